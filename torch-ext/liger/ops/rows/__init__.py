"""The one kernel behind the ops that treat each row apart."""
