"""The code that runs inside a training job, on behalf of `watcher.callback`.

A job that has not installed trainer-watcher loads this package through `run`, under another name,
or as a copy that `copy-callback` made. Its modules therefore run on Python 3.9, and import only the
standard library and, with relative imports at the top of the file, each other.
"""
