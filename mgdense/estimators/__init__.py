"""scikit-learn estimators that fit on partitioned matrices.

Given an `mg.Array` they run in its context and return lazy Arrays. Given NumPy or pandas they run
in a temporary embedded context on `device=`, and return NumPy. Fitted attributes are NumPy.
"""

from mgdense.estimators.imputer import SimpleImputer
from mgdense.estimators.kmeans import KMeans
from mgdense.estimators.linear import LinearRegression, Ridge
from mgdense.estimators.logistic import LogisticRegression
from mgdense.estimators.neighbors import NearestNeighbors
from mgdense.estimators.pca import PCA
from mgdense.estimators.scaler import MinMaxScaler, RobustScaler, StandardScaler

__all__ = [
    "PCA",
    "KMeans",
    "LinearRegression",
    "LogisticRegression",
    "MinMaxScaler",
    "NearestNeighbors",
    "Ridge",
    "RobustScaler",
    "SimpleImputer",
    "StandardScaler",
]
