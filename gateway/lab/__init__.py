"""Everything that stands in for a fleet or measures one. The gateway itself never imports it."""
