"""Ways to fill a folder with a user's files, and to see that a command left it as it was."""

from pathlib import Path


def everything_in(folder):
    """Includes hidden files, links and empty directories."""
    return {
        path: path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        for path in Path(folder).rglob("*")
    }


def put_own_files(folder, *names):
    """Returns a function that tells whether they are all still there, unchanged."""
    files = [Path(folder, name) for name in names]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text('{"mine": true}\n')
    return lambda: all(file.is_file() and file.read_text() == '{"mine": true}\n' for file in files)


def flip_last_byte(file):
    content = Path(file).read_bytes()
    Path(file).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
