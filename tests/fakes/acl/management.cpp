// The driver's management library, DCMI. The wheel has no header for it.
#include "common.h"

struct dcmi_pcie_info_all {
  unsigned vendor, subvendor, device, subdevice;
  int domain;
  unsigned bdf_bus, bdf_device, bdf_function;
  unsigned char reserved[32];
};

// Cards are numbered apart from devices, so that a mix-up shows.
constexpr int first_card_id = 4;

extern "C" int dcmi_init() { return fake::enter(__func__); }

extern "C" int dcmi_get_card_id_device_id_from_logicid(int* card, int* chip, unsigned logical) {
  *card = first_card_id + logical;
  *chip = 0;
  return fake::enter(__func__);
}

extern "C" int dcmi_get_device_pcie_info_v2(int card, int chip, dcmi_pcie_info_all* info) {
  if (card < first_card_id || chip != 0) return -8001;
  *info = {};
  sscanf(fake::pci_address(card - first_card_id).c_str(), "%*x:%x", &info->bdf_bus);
  return fake::enter(__func__);
}
