import os
import shutil

# Triton reads this when anything first imports it, which torch may do.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"
