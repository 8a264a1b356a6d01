import pytest

from sparkfs import AutoSelector
from sparkfs.job import config, stages
from sparkfs.job.messages import find_secrets, redact_secrets
from tests.job.conftest import build_job

SEQUENTIAL = """
    [[stages]]
    type = "SequentialFeatureSelector"
    evaluator = "BinaryClassificationEvaluator"
"""
AUTO = """
    [[stages]]
    type = "AutoSelector"
"""
STABILITY = """
    [[stages]]
    type = "StabilitySelector"
"""


def build_top_job(top, stage=""):
    return build_job(stage=stage).replace("[output]", f"[output]\ntop = {top}")


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (build_job(source="grup = 'x'"), "unknown key 'grup'. Did you mean 'group'"),
        (build_job(source="include = 'tenure'"), "include must be a list"),
        (build_job(source="table = 'churn'"), "a path or a table, and not both"),
        (build_job(source="include = ['tenur']"), "Did you mean 'tenure'"),
        (build_job(source="include = ['x_*']"), "'x_*', which matches no column"),
        (build_job(source="group = 'customer'"), "Did you mean 'customer_id'"),
        (build_job(source="where = 'tenur > 1'"), "`tenure`"),
        (build_job(source="where = 'tenure >'"), "Syntax error"),
        (build_job(source="options = {decimals = ','}"), "Did you mean 'decimal'"),
        (build_job(source="options = {sep = ';'}"), "label names 'churn', which is not in"),
        (build_job(path="absent.csv"), "absent.csv"),
        (build_job(stage="treshold = 1"), "Did you mean 'threshold'"),
        (build_job(stage="threshold = 2"), "Stage 1: threshold must be"),
        (build_job(stage="weightCol = 'w'"), "weightCol names 'w'"),
        (build_job(source="top = 3"), "unknown key 'top'. It belongs under [output]"),
        (build_job(source="holdout = 20"), "holdout must be a fraction"),
        (build_job(source="holdout = 0.2").replace('label = "churn"', ""), "needs a label"),
        (build_job(source="time = 'tenur'"), "Did you mean 'tenure'"),
        (build_job(source="time = 'churn'"), "must be different columns"),
        (build_job(source="id = 'customer'"), "id names 'customer', which is not in the data"),
        (build_job(source="id = 3"), "id must be a column name or a list"),
        (build_job(source="id = ['churn']"), "both the label and an id"),
        (build_job(source="keep = ['churn']"), "keep names 'churn'"),
        (
            build_job(source="keep = 'plan'", stage="inputCols = ['noise']"),
            "not in any stage's inputCols",
        ),
        (build_job(source="holdoutFrom = 2024-01-01"), "holdoutFrom needs a time column"),
        (build_job(source="holdoutFrom = 3\nholdout = 0.2"), "Set one of them"),
        (build_job(source="maxPsi = 0"), "maxPsi needs a time column"),
        (build_job(source="maxPsi = -1"), "maxPsi is -1"),
        (build_job(source="maxPsi = 1\ntime = 'noise'"), "no stage measures drift"),
        (build_job(source="timeFormat = 'yy/MM/dd'"), "must have strptime's codes"),
        (build_job(source="timeFormat = '%m/%d'"), "include the year"),
        (build_top_job(1, "outputCol = 'x'"), "top cannot follow a stage that has outputCol"),
        (build_top_job(1, "keepCols = ['plan', 'noise']"), "keepCols names 2 columns"),
        (build_top_job("true"), "top must be an integer"),
        (build_job(stage=STABILITY + "selector = 'Boruta'"), "Did you mean 'BorutaSelector'"),
        (build_job(stage=AUTO + "maxScoreLoss = 2"), "Stage 2: maxScoreLoss must be"),
        (build_job(stage=AUTO + "excludeCols = ['x_*']"), "excludeCols names 'x_*'"),
        ("stages = []" + build_job().partition("[[stages]]")[0], "needs a [[stages]] table"),
        (build_job(stage=STABILITY), "selector is not set"),
        (build_job().replace("Filter", "Filtre"), "Did you mean 'CorrelationFilter'"),
        (build_job().replace("[[stages]]", "[stages]"), "double brackets"),
        (build_job().replace("[output]", "[output"), "not valid TOML"),
        (build_job(stage=SEQUENTIAL + "estimator = 'Logistic'"), "'LogisticRegression'"),
        (build_job(stage=SEQUENTIAL + "estimator = 'os.PathLike'"), "not a Spark estimator"),
        (
            build_job(stage=SEQUENTIAL + "estimator = {type = 'LinearSVC', regParam = -1}"),
            "regParam given invalid value -1",
        ),
        (
            build_job(stage=SEQUENTIAL + "estimator = 'LinearSVC'\nkeepCols = ['plans']"),
            "Stage 2: keepCols names 'plans'",
        ),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_invalid_config_is_rejected_before_the_input_is_scanned(
    sparkfs, forbid_data_scan, job, message
):
    assert message in sparkfs.get_error(sparkfs.write_job(job))
    assert not (sparkfs.directory / "out").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit --input @churn.csv --output @out", "--label"),
        ("fit --input @churn.csv --label churn --output @out --top 0", "at least 1"),
        ("fit --input @churn.csv --label churn --output @out --holdout 1", "between 0 and 1"),
        ("fit --input @churn.csv --label churn --output @out --holdout nan", "between 0 and 1"),
        (
            "fit --input @churn.csv --label churn --output @out --top 1 --keep plan noise",
            "top is 1",
        ),
        ("fit @absent.toml --top 0", "--top cannot be combined with a job file"),
        ("fit @absent.toml --max-psi 0", "--max-psi cannot be combined with a job file"),
        ("fit @absent.toml", "no job file"),
        ("fit @absent.toml --label churn", "--label cannot be combined with a job file"),
        ("fit --input @churn.csv --label churm --output @out", "Did you mean 'churn'"),
        ("apply --model @absent --input @churn.csv --output @out", "no PipelineModel"),
    ],
)
def test_invalid_arguments_are_rejected(sparkfs, forbid_data_scan, line, message):
    assert message in sparkfs.get_error(line)


def test_a_job_file_may_be_at_a_hadoop_uri(sparkfs):
    sparkfs.write_job(build_job(stage="treshold = 1"))
    assert "no Param 'treshold'" in sparkfs.get_error("fit file://@job.toml")


def test_candidates_are_listed_matched_or_excluded(spark):
    schema = spark.createDataFrame(
        [],
        "`x[1]` int, use_a int, use_b string, use_id int, use_on date, w int, other int, churn int",
    ).schema
    later_stage = (
        SEQUENTIAL
        + """
        estimator = ["StandardScaler", {type = "LogisticRegression", weightCol = "w"}]
        keepCols = ["use_b"]
    """
    )
    job = config.parse_job(
        build_job(source="include = ['use_*', 'x[1]', 'w']", stage=later_stage), "job"
    )
    first, second = stages.assign_candidates(stages.create_selectors(job), job.input, schema)
    assert first.getInputCols() == second.getInputCols() == ["x[1]", "use_a", "use_b"]
    assert first.getKeepCols() == ["use_b"]
    assert second.getEstimator().getStages()[1].getLabelCol() == "churn"
    assert second.getEvaluator().getLabelCol() == "churn"


def build_selectors(source, stage_tables=""):
    text = f"{stage_tables}\n[output]\npath = 'out'\n[input]\npath = 'in'\nlabel = 'y'\n{source}"
    return stages.create_selectors(config.parse_job(text, "job"))


def test_the_default_stage_is_auto_selector_and_drops_by_drift_only_on_request(spark):
    (auto,) = build_selectors("time = 't'\ngroup = 'g'")
    assert isinstance(auto, AutoSelector)
    assert (auto.getLabelCol(), auto.getTimeCol(), auto.getGroupCol()) == ("y", "t", "g")
    quality, auto = build_selectors("time = 't'\nmaxPsi = 0.1")
    assert isinstance(auto, AutoSelector)
    assert (quality.getTimeCol(), quality.getMaxPsi()) == ("t", 0.1)
    (quality,) = build_selectors("time = 't'", "[[stages]]\ntype = 'QualityFilter'")
    assert (quality.getTimeCol(), quality.getMaxPsi()) == ("t", 0.25)


@pytest.mark.parametrize(
    ("split_param", "expected"),
    [
        ("", ("g", "t")),
        ("timeCol = 'own'", ("g", "own")),
        ("timeCol = ''", ("g", None)),
        ("foldCol = 'f'", (None, None)),
    ],
)
def test_a_nested_selector_inherits_group_and_time(spark, split_param, expected):
    nested = f"[stages.selector]\ntype = 'SequentialFeatureSelector'\n{split_param}"
    (stability,) = build_selectors("group = 'g'\ntime = 't'", STABILITY + nested)
    assert stability.getGroupCol() == "g"
    assert (stability.getSelector().getGroupCol(), stability.getSelector().getTimeCol()) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("", ["*", "a", "a_id"]),
        ("include = ['*']", ["*"]),
        ("exclude = ['*']", ["a", "a_id"]),
        ("id = 'a_id'", ["*", "a"]),
        ("exclude = ['a*']\nkeep = 'a_id'", ["*", "a_id"]),
    ],
)
def test_an_exact_name_takes_precedence_over_a_pattern(spark, source, expected):
    schema = spark.createDataFrame([], "`*` int, a int, a_id int, y int").schema
    job = config.parse_job(
        f"[output]\npath = 'o'\n[input]\npath = 'i'\nlabel = 'y'\n{source}", "job"
    )
    assert (
        stages.assign_candidates(stages.create_selectors(job), job.input, schema)[-1].getInputCols()
        == expected
    )


def test_spark_settings_may_be_quoted_or_dotted():
    job = config.parse_job(build_job() + '[spark]\n"spark.a.b" = 1\nc.d = true', "job")
    assert job.spark == {"spark.a.b": 1, "spark.c.d": True}


def test_secrets_are_redacted():
    secrets = find_secrets({"fs.s3a.secret.key": "s3/cr+t", "fs.s3a.endpoint": "example.com"})
    assert redact_secrets("s3/cr+t at example.com", secrets) == "*** at example.com"
    assert redact_secrets("s3a://id:a/b@bucket/x?sig=abc&y") == "s3a://***@bucket/x?sig=***&y"
    for uri in ("hdfs://node:8020/a@b", "abfss://container@account/x"):
        assert redact_secrets(uri) == uri


def assign_candidates(spark, source, stage_tables):
    schema = spark.createDataFrame([], "wx_a int, wx_b int, wx_id int, other int, y int").schema
    text = f"{stage_tables}\n[output]\npath = 'out'\n[input]\npath = 'in'\nlabel = 'y'\n{source}"
    job = config.parse_job(text, "job")
    return stages.assign_candidates(stages.create_selectors(job), job.input, schema)


@pytest.mark.parametrize(
    ("type_name", "params", "expected"),
    [
        ("AutoSelector", "featureGroups = {wx = ['wx_*']}", ["wx_a", "other"]),
        ("BorutaSelector", "featureGroups = {wx = ['wx_*']}", ["wx_a"]),
        ("BorutaSelector", "inputCols = ['wx_*']\nkeepCols = ['wx_*']", ["wx_a"]),
        ("BorutaSelector", "inputCols = ['wx_*', 'wx_b']", ["wx_a", "wx_b"]),
    ],
)
def test_stage_patterns_skip_ids_and_excluded_columns(spark, type_name, params, expected):
    stage_table = f"[[stages]]\ntype = '{type_name}'\n{params}"
    (selector,) = assign_candidates(spark, "exclude = ['wx_b']\nid = 'wx_id'", stage_table)
    assert selector.getInputCols() == expected


@pytest.mark.parametrize("entry", ["wx", "wx_?"])
def test_an_earlier_stage_keeps_a_later_required_group_or_pattern(spark, entry):
    params = f"featureGroups = {{wx = ['wx_?']}}\nkeepCols = ['{entry}']"
    quality, _ = assign_candidates(spark, "", f"[[stages]]\ntype = 'QualityFilter'{AUTO}{params}")
    assert quality.getKeepCols() == ["wx_a", "wx_b"]
