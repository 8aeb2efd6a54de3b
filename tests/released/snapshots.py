"""What each release promised, as lines of `subject: fact`, and the rule by which today's code keeps it."""

from pathlib import Path

INPUTS = Path(__file__).with_name("inputs")
FOLDER = Path(__file__).with_name("releases")
RELEASES = sorted(FOLDER.iterdir())


def broken(released, today):
    """A fact may be added but not lost. A fact that `requires` something may be lost but not added."""
    released, today = set(released), set(today)
    subjects = {line.partition(": ")[0] for line in released}
    lost = [f"lost {line}" for line in released - today if ": requires " not in line]
    demanded = [
        f"new {line}"
        for line in today - released
        if ": requires " in line and line.split(": ")[0] in subjects
    ]
    return sorted(lost + demanded)


def assert_kept(part, today, subject=""):
    """Compares with the lines of `part` that start with `subject`, in every release that has any."""
    today, compared = list(today), False
    for snapshot in FOLDER.glob(f"*/{part}.txt"):
        released = [line for line in snapshot.read_text().splitlines() if line.startswith(subject)]
        compared |= bool(released)
        faults = broken(released, today)
        assert not faults, "\n".join([f"This breaks release {snapshot.parent.name}:", *faults])
    assert compared, f"no release has {subject!r} in {part}.txt"


def keys_in(folder):
    return sorted(path.stem for path in Path(folder).rglob("*.kv"))
