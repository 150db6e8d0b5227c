"""The flags and records that the ops and their back ends share."""
