"""Find the directories that may be runs, and their files. `watcher.sources` parses the files."""
