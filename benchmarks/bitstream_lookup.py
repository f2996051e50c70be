"""The CPU time of looking up functions in a large bitstream directory.

python -m benchmarks.bitstream_lookup

The first lookup of a process reads every header. One that matches no file lists the directory
again, which costs as much as after a file is added.
"""

import tempfile
import time
from pathlib import Path

from accel.bitstreams.directory import Directory
from accel.model.profiles import ImageQuery
from accel.sim import bitstreams

FILES, FUNCTIONS = 4200, 16


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        path = Path(name)
        for number in range(FILES):
            (path / f"f{number}.gbs").write_bytes(bitstreams.build(f"f{number}"))
        directory = Directory(path)
        for case in ("first use", "again", "after a file is added"):
            if "added" in case:
                (path / "new.gbs").write_bytes(bitstreams.build("new"))
            time.sleep(0.1)
            began = time.process_time()
            for number in range(FUNCTIONS):
                directory.find(ImageQuery("function_name", f"f{number}"))
            print(f"{case}: {1000 * (time.process_time() - began):.1f} ms")


if __name__ == "__main__":
    main()
