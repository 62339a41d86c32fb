from watcher.cli import main

main(prog_name="trainer-watcher")
