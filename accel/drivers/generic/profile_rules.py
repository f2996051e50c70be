"""What a device profile cannot ask of a parent of mediated devices."""

from accel.model.profile_checks import ProfileRules, TraitFamily

RULES = ProfileRules(
    trait_families=(
        TraitFamily(r"CUSTOM_MDEV_NAME_.+", "type"),
        TraitFamily(r"CUSTOM_MDEV_(?!NAME_).+", "type"),
        TraitFamily(r"CUSTOM_VGPU_HEADS_[0-9]+", "number of display heads"),
        TraitFamily(r"CUSTOM_VGPU_FRAMEBUFFER_[0-9]+M", "size of frame buffer"),
    ),
    size_traits={r"CUSTOM_VGPU_FRAMEBUFFER_([0-9]{1,7})M": 1},
)
