"""The built-in rules.

Each module defines detectors and suppressions, and declares the `Rule`s that combine them.
`engine.BUILTIN_RULES` lists the rules. Every suppression has a test with a run that would be
reported without it.
"""
