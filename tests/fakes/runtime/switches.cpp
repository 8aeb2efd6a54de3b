// Switches, call counters and the list of devices.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <sstream>

#include "runtime.h"

namespace fake {
namespace {

struct Switches {
  std::mutex lock;
  std::map<std::string, std::string> values;
  std::map<std::string, long> counts;
};

// State is never destroyed, here or in the other files: vendor code still calls in while the process exits.
Switches& switches = *new Switches;

std::vector<int> visible_cards() {
  std::vector<int> cards;
  int installed = number("cards", 2), card;
  if (const char* listed = getenv(visible_variable)) {
    std::istringstream words(listed);
    for (char comma; words >> card && card >= 0 && card < installed; words >> comma) cards.push_back(card);
  } else {
    for (card = 0; card < installed; card++) cards.push_back(card);
  }
  return cards;
}

}  // namespace

std::string text(const std::string& name, const std::string& otherwise) {
  std::lock_guard guard(switches.lock);
  if (auto found = switches.values.find(name); found != switches.values.end()) return found->second;
  const char* value = getenv(("FAKE_" + name).c_str());
  return value ? value : otherwise;
}

long number(const std::string& name, long otherwise) {
  std::string value = text(name, "");
  return value.empty() ? otherwise : std::stol(value);
}

void count(const std::string& name, long times) {
  std::lock_guard guard(switches.lock);
  switches.counts[name] += times;
}

int enter(const std::string& function) {
  count(function);
  return number("fail_" + function, 0);
}

int device_count() { return visible_cards().size(); }

int card_of(int index) { return visible_cards().at(index); }

std::string pci_address(int card) {
  char address[16];
  snprintf(address, sizeof address, "0000:%02X:00.0", 0xC1 + card);
  return address;
}

}  // namespace fake

// A null value puts the switch back.
extern "C" void fake_set(const char* name, const char* value) {
  std::lock_guard guard(fake::switches.lock);
  fake::switches.values.erase(name);
  if (value) fake::switches.values[name] = value;
}

extern "C" long fake_count(const char* name) {
  std::lock_guard guard(fake::switches.lock);
  return fake::switches.counts[name];
}
