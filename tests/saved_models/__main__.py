import json

import separa
from saved_models import CURRENT_DIRECTORY, compute_outputs, get_fitted_model
from separa.io.model_file.serialization import KINDS

CURRENT_DIRECTORY.mkdir(exist_ok=True)
for kind in KINDS:
    path = CURRENT_DIRECTORY / f"{kind}.separa"
    if not path.exists():
        outputs = compute_outputs(get_fitted_model(kind), kind)
        record = {name: output.tolist() for name, output in outputs.items()}
        path.with_suffix(".json").write_text(json.dumps(record) + "\n")
        separa.save(get_fitted_model(kind), path)
        print(f"wrote {path.name}")
