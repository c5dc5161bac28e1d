"""The one dispatch, with no transport in it: admit, resolve refs, bind, run, marshal."""
