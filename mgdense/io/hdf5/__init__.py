"""HDF5, including netCDF-4, and MATLAB files of every version."""
