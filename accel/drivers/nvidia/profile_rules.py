"""What a device profile cannot ask of an NVIDIA GPU."""

from accel.model.profile_checks import ProfileRules, TraitFamily

RULES = ProfileRules(
    exclusive_classes=(("PGPU", "CUSTOM_MIG"), ("FPGA", "CUSTOM_MIG")),
    trait_families=(
        TraitFamily(r"CUSTOM_MIG_[0-9].+", "MIG profile"),
        # A product's trait is the start of the traits of its types.
        TraitFamily(r"CUSTOM_NVIDIA_[0-9A-F]{4}(_.+)?", "type", nested=True),
    ),
    unlinked_classes=("CUSTOM_MIG",),
    size_traits={r"CUSTOM_(?:NVIDIA_[0-9A-F]{4}_)?MIG_[0-9]G_([0-9]{1,4})GB(?:_.+)?": 1024},
)
