"""Benchmark runs that can be killed and taken up again, and their records."""
