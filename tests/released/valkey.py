"""A release's keys and values in Valkey, as a ZIP file. Valkey and Redis do not read each other's RDB."""

import zipfile

from tests.released import stored
from tests.stores.servers import Valkey


def write(release):
    with Valkey() as server, zipfile.ZipFile(release / "valkey.zip", "w") as dump:
        stored.store(large=True, remote_url=server.url)
        for key in sorted(server.call("KEYS", "*")):
            dump.writestr(zipfile.ZipInfo(key.decode()), server.call("GET", key), zipfile.ZIP_DEFLATED)


def load(release, server):
    with zipfile.ZipFile(release / "valkey.zip") as dump:
        for key in dump.namelist():
            server.call("SET", key, dump.read(key))
