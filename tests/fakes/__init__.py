"""Stand-ins for drivers and vendor tools, so that no test touches a real one."""
