from nmsfuse.cli import main

raise SystemExit(main())
