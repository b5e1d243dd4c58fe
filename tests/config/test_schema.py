import pytest

from llm import UserError, load_recipe
from llm.config import loader


def write(folder, text, name="recipe.yaml"):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_later_layers_win_key_by_key(tmp_path):
    write(tmp_path, "extends: gpt-tiny\ntrain: {steps: 7, seed: 3}", "base.yaml")
    recipe = load_recipe(write(tmp_path, "extends: base.yaml\ntrain: {steps: 9}"), ["train.batch_size=4"])
    assert (recipe.train.steps, recipe.train.seed, recipe.train.batch_size, recipe.model.width) == (
        9,
        3,
        4,
        64,
    )


def test_paths_start_at_the_file_that_gives_them(tmp_path, monkeypatch):
    write(
        tmp_path, "extends: gpt-tiny\ntokenizer: t.model\ndata: {corpora: {a: {path: ../a}}}", "sub/base.yaml"
    )
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "extends: ../sub/base.yaml", "other/recipe.yaml")
    recipe = load_recipe("other/recipe.yaml", ["data.corpora.b.path=b"])
    assert recipe.tokenizer == str(tmp_path / "sub/t.model")
    assert [corpus.path for corpus in recipe.data.corpora.values()] == [
        str(tmp_path / "a"),
        str(tmp_path / "b"),
    ]


@pytest.mark.parametrize("name", ["2024", "007", "1e3", "no", "a: b", "c #1", "[x]", "null.d"])
def test_a_path_in_an_override_is_taken_as_typed(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_recipe("gpt-tiny", [f"data.corpora.a.path={name}"]).data.corpora["a"].path == str(
        tmp_path / name
    )


def test_a_file_replaces_corpora_and_an_override_edits_them(tmp_path):
    path = write(
        tmp_path, "extends: gpt3-125m\ndata: {corpora: {no: {weight: 2, tokens: 5}, 2019: {weight: 1}}}"
    )
    assert list(load_recipe(path).data.corpora) == ["no", "2019"]
    edited = load_recipe(path, ["data.corpora.no.weight=5", "data.corpora.2019=null"]).data.corpora
    assert [(name, c.weight, c.tokens) for name, c in edited.items()] == [("no", 5, 5)]
    assert list(load_recipe(path, ["data.corpora={x: {weight: 1}}"]).data.corpora) == ["x"]


def test_one_way_of_saying_a_length_drops_the_other():
    assert load_recipe("gpt3-125m", ["train.steps=5"]).train.tokens is None
    train = load_recipe("gpt-tiny", ["train.tokens=1.5e6"]).train
    assert (train.steps, train.tokens) == (None, 1_500_000)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = "extends: gpt-tiny\n\ntrain:\n  steps: 5  # é\n"
    saved = write(tmp_path, text.replace("\n", "\r\n").encode(encoding), "saved.yaml")
    assert load_recipe(saved) == load_recipe(write(tmp_path, text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  stpes: 5", r"recipe.yaml:3: unknown key 'train.stpes'. Did you mean 'train.steps'"),
        ("trian: {}", "Did you mean 'train'"),
        ("Train: {}", "Did you mean 'train'"),
        ("model: {layers: 3}", "Did you mean 'model.encoder.layers' or 'model.decoder.layers'"),
        ("data: {corpora: {a: {wieght: 1}}}", "Did you mean 'data.corpora.a.weight'"),
        ("train.steps: 5", "nested keys"),
        ("train: {steps: 5}\ntrain: {seed: 1}", "recipe.yaml:3: 'train' is given twice"),
        ("train:\n  steps: many", "recipe.yaml:3: train.steps: .*'many'"),
        ("train: {steps: 2.5}", "train.steps"),
        ("train: {steps: yes}", "train.steps"),
        ("train: {steps: 5, tokens: 9}", "not both"),
        ("train: {microbatch_size: 5}", "must divide"),
        ("train: 5", "expected a section"),
        ("optimizer: {learning_rate: .nan}", "finite"),
        ("data: {corpora: {a: {weight: -1}}}", "data.corpora.a.weight"),
        ("data: {corpora: {a: {weight: 0}}}", "every weight is 0"),
        ("data: {corpora: {a: }}", "data.corpora.a"),
        ("mesh: {data: -1}", "one -1"),
        ("model: {decoder: {heads: 5}}", "must divide width"),
        ("model: {max_positions: 8}", "over model.max_positions"),
        ("train:\n\tsteps: 5", "recipe.yaml:3: not valid YAML"),
        ("train:\xa0\n  steps: 5", "no-break space"),
        ("train:\n\xa0\xa0steps: 5", "no-break space"),
        ("tokenizer: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_mistake_names_its_place_and_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_recipe(write(tmp_path, f"extends: gpt-tiny\n{text}\n"))


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ("gpt-tinny", [], "nearest bundled name is 'gpt-tiny'"),
        ("gpt-tiny", ["train.batchsize=3"], "Did you mean 'train.batch_size'"),
        ("gpt-tiny", ["train.steps"], "dotted.key=value"),
        ("gpt-tiny", ["train.steps=0"], "override train.steps=0: train.steps"),
        ("gpt-tiny", ["train.ramp="], "has no value"),
        ("gpt3-125m", ["data.corpora.book1=null"], "books1"),
    ],
)
def test_a_mistake_on_the_command_line(source, overrides, message):
    with pytest.raises(UserError, match=message):
        load_recipe(source, overrides)


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: recipe.yaml", "circle"),
        (ALIASES, "100,000 values"),
        ("a: " + "[" * 5000, "levels"),
        ("#" * (loader.MAX_BYTES + 1), "larger than"),
    ],
    ids=["circle", "aliases", "nesting", "size"],
)
def test_input_past_a_limit_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_recipe(write(tmp_path, text))


def test_a_changed_copy_is_validated():
    with pytest.raises(ValueError, match="must divide"):
        load_recipe("gpt-tiny").train.replace(microbatch_size=5)
