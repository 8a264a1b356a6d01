import pytest

from sparkfs._data import dates


@pytest.mark.parametrize("word", ["Market", "Decile", "Junior", "Marker", "Octane", "Novel"])
@pytest.mark.parametrize("template", ["{} {:02d}", "{}-20{:02d}"])
def test_a_word_that_starts_like_a_month_is_a_category(word, template):
    assert not dates.is_date_sample([template.format(word, number) for number in range(1, 11)])


@pytest.mark.parametrize("word", ["Sep", "sept", "SEPTEMBER"])
def test_abbreviated_and_full_month_names_are_parsed(word):
    assert dates.is_date_sample([f"{word} {year}" for year in range(2011, 2015)])
    assert f"{dates.parse_time(f'{word} 2011'):%Y-%m}" == "2011-09"
