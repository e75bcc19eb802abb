from sdjax.cli import main

raise SystemExit(main())
