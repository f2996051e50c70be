"""The accel accelerator lifecycle service."""
