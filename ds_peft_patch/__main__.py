from ds_peft_patch.cli import main

raise SystemExit(main())
