"""What a device profile cannot ask of an Intel FPGA."""

from accel.model.profile_checks import ProfileRules, TraitFamily

WHOLE_REGION = "CUSTOM_FPGA_WHOLE_REGION"

RULES = ProfileRules(
    single_unit={("FPGA", WHOLE_REGION): "a region can be taken whole only once"},
    trait_families=(TraitFamily(r"CUSTOM_FPGA_FUNCTION_ID_.+", "function"),),
)
