# accel reads a policy.yaml that lies beside its configuration file.
# Rules that are not named here keep the defaults in etc/policy.yaml.sample.

# Let a project's readers see that project's history.
"accel:history:get_all": "rule:project_reader_or_admin"

# Let a project's managers create device profiles, which all projects share.
"cyborg:device_profile:create": "rule:project_manager_or_admin"
