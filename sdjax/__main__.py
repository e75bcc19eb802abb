from sdjax.cli import run

run()
