import os

import pytest

from kvhal.memory_file import create_memory_file


@pytest.mark.parametrize("size_bytes", [0, 16384])
def test_its_size_is_sealed_and_no_program_inherits_it(size_bytes):
    with open(create_memory_file("test", 8192), "r+b") as file:
        with pytest.raises(PermissionError):
            file.truncate(size_bytes)
        assert (len(file.read()), os.get_inheritable(file.fileno())) == (8192, False)
