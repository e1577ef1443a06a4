"""A model of vLLM engines, calibrated to published MI300X figures. Nothing here runs on a GPU."""
