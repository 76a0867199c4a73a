import os

os.environ["MPLBACKEND"] = "Agg"
os.environ["TQDM_DISABLE"] = "1"
