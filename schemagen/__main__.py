from schemagen.cli import main

raise SystemExit(main())
