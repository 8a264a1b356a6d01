"""In-memory file systems with the weakest guarantees that the commit protocol relies on.

As on S3, a move is a copy and a delete, and a directory is deleted one file at a time. As on a
local disk, a file is empty before it has its content.
"""

import uuid

from sparkfs._spark.filesystem import FileSystem, HadoopFileSystem


class MemoryConnectFileSystem(FileSystem):
    """Calls ``on_change`` after every atomic change, and ``on_read`` before every listing."""

    def __init__(self, files, on_change=lambda: None, on_read=lambda: None):
        self.files, self.on_change, self.on_read = files, on_change, on_read

    def list_files(self, directory):
        self.on_read()
        return self._list_files(directory)

    def list_names(self, directory):
        return sorted({file.partition("/")[0] for file in self.list_files(directory)})

    def exists(self, path):
        return path in self.files or any(file.startswith(f"{path}/") for file in self.files)

    def is_file(self, path):
        return path in self.files

    def create_marker(self, path):
        self._set_content(path, "")

    def read_text(self, path):
        self.on_read()
        if path not in self.files:
            raise FileNotFoundError(path)
        return self.files[path]

    def write_text(self, path, text):
        self._set_content(path, "")
        self._set_content(path, text)

    def write_line(self, directory, line):
        temporary = f"{directory}/_temporary/{uuid.uuid4()}"
        self._set_content(temporary, line)
        self.move(temporary, f"{directory}/part-00000-{uuid.uuid4()}.txt")

    def read_line(self, directory):
        return self.read_text(f"{directory}/{max(self.list_names(directory))}")

    def move(self, source, target):
        assert target not in self.files
        self._set_content(target, self.files[source])
        self.delete(source)

    def delete(self, path):
        for file in (
            [path] if path in self.files else [f"{path}/{f}" for f in self._list_files(path)]
        ):
            if self.files.pop(file, None) is not None:
                self.on_change()

    def delete_if_empty(self, directory):
        """There are no empty directories."""

    def _list_files(self, directory):
        prefix = f"{directory}/"
        return sorted(file.removeprefix(prefix) for file in self.files if file.startswith(prefix))

    def _set_content(self, path, text):
        self.files[path] = text
        self.on_change()


class MemoryHadoopFileSystem(MemoryConnectFileSystem, HadoopFileSystem):
    process_files = FileSystem.process_files

    def copy_directory(self, source, target):
        for file in self._list_files(source):
            self._set_content(f"{target}/{file}", self.files.get(f"{source}/{file}", ""))

    def get_mode(self, path):
        return 0o666
