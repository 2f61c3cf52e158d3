"""kernels/abi.py and kernels/abi.h agree."""

import re
import struct

import pytest
from support import ROOT, run

from treedecode.kernels import abi

HEADER = ROOT / "treedecode" / "kernels" / "abi.h"
SOURCE = re.sub(r"//.*", "", HEADER.read_text())
C_STRUCTS = {name: body for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", SOURCE, re.DOTALL)}
FORMATS = {
    name.title().replace("_", ""): value
    for name, value in vars(abi).items()
    if name.isupper() and isinstance(value, str)
}
PRELUDE = f"""#include <stdio.h>
#include "{HEADER}"
#define SHOW(field) printf(#field " %td %zu %d\\n", (char*)&s.field - (char*)&s, sizeof s.field, \\
                           _Generic(s.field, float: 1, double: 1, default: 0))
"""


def output_of(statements, directory):
    (directory / "abi.c").write_text(PRELUDE + "int main(void) {\n" + "\n".join(statements) + "\n}\n")
    run(["cc", "-o", directory / "abi", directory / "abi.c"])
    return run([directory / "abi"]).splitlines()


def show_fields(name, prefix=""):
    """Yields C statements that print each scalar of a struct, including those of its arrays and nested structs."""
    for declaration in C_STRUCTS[name].split(";")[:-1]:
        kind = declaration.split()[0]
        for declarator in declaration.split(","):
            field, length = re.search(r"(\w+)(?:\[(.+)\])?$", declarator.strip()).groups()
            path, index = prefix + field, f"i_{field}"
            path += f"[{index}]" if length else ""
            nested = kind in C_STRUCTS and "*" not in declarator
            body = "".join(show_fields(kind, f"{path}.")) if nested else f"SHOW({path});"
            yield f"for (int {index} = 0; {index} < ({length or 1}); {index}++) {{ {body} }}"


def python_fields(layout):
    """Returns (offset, size, is a float) for each scalar of a `struct` format, and the offsets of its pad bytes."""
    codes = "".join(int(count or 1) * code for count, code in re.findall(r"(\d*)(\D)", layout)).replace("s", "B")
    fields, padding = [], set()
    for index, code in enumerate(codes):
        size = struct.calcsize(code)
        offset = struct.calcsize(codes[: index + 1]) - size
        if code == "x":
            padding.add(offset)
        else:
            fields.append((offset, size, code in "fd"))
    return fields, padding


@pytest.mark.parametrize("name", FORMATS)
def test_every_field_has_the_same_offset_size_and_kind(name, tmp_path):
    size, *lines = output_of([f"{name} s;", 'printf("%zu\\n", sizeof s);', *show_fields(name)], tmp_path)
    expected, padding = python_fields(FORMATS[name])
    in_c = [(field, tuple(map(int, numbers))) for field, *numbers in map(str.split, lines)]
    in_c = [(field, found) for field, found in in_c if not ("unused" in field and found[0] in padding)]
    for (field, found), wanted in zip(in_c, expected, strict=True):
        assert found == wanted, f"{name}.{field}"
    assert int(size) == struct.calcsize(FORMATS[name])


def test_every_struct_has_a_format():
    assert FORMATS.keys() == C_STRUCTS.keys()


def test_the_constants_are_equal(tmp_path):
    required, in_header = ("PAGE_", "TILE_", "BLOCK_", "COMBINE_", "STATE_", "MAX_PEERS", "STRIPES"), SOURCE.split()
    expected = {name: value for name, value in vars(abi).items() if isinstance(value, int)}
    expected = {name: value for name, value in expected.items() if name.startswith(required) or name in in_header}
    expected |= {name.upper(): code for name, code in abi.DTYPE_CODES.items()}
    values = output_of([f'printf("%lld\\n", (long long)({name}));' for name in expected], tmp_path)
    assert dict(zip(expected, map(int, values), strict=True)) == expected
