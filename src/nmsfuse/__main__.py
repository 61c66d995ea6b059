from nmsfuse.cli import run

raise SystemExit(run())
