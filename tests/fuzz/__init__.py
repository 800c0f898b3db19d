"""Coverage-guided fuzzing with atheris: `python -m tests.fuzz framer -max_total_time=300`."""
