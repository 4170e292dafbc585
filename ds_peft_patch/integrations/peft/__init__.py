"""PEFT. Tuners are patched through their base classes, so one that PEFT adds later is covered too."""
