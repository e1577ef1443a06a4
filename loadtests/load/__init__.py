"""The parts of loadtests/locustfile.py, and the command that runs it headless."""
