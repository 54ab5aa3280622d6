from pathlib import Path

import pytest

from bench.cells.errors import InputError
from bench.datasets.gene_list import read_genes

GENES = ("CD4", "HLA-A", "MT-CO1")


def read(text, encoding="utf-8"):
    Path("genes.csv").write_bytes(text.encode(encoding))
    return read_genes(Path("genes.csv"))


SAVED = [
    "CD4\nHLA-A\nMT-CO1",
    "\ufeffCD4 \r\nHLA-A\r\n\r\nMT-CO1\r\n\r\n",
    "CD4, HLA-A, MT-CO1\n",
    "Gene symbol\nCD4\nHLA-A\nMT-CO1\n",
    "gene;;\nCD4;;\nHLA-A;;\nMT-CO1;;\n;;\n",
    ",0\n0,CD4\n1,HLA-A\n2,MT-CO1\n",  # Series.to_csv()
    "0\nCD4\nHLA-A\nMT-CO1\n",  # With index=False
    ",gene_ids,means\nCD4,ENSG1,0.5\nHLA-A,ENSG2,1e-3\nMT-CO1,ENSG3,\n",  # adata.var.to_csv()
    '""\nCD4\nHLA-A\nMT-CO1\n',  # adata.var[[]].to_csv()
    '"","x"\n"1","CD4"\n"2","HLA-A"\n"3","MT-CO1"\n',  # write.csv
    '"x"\n"1" "CD4"\n"2" "HLA-A"\n"3" "MT-CO1"\n',  # write.table
    "marker\tscore\nCD4\t1,5\nHLA-A\t2\nMT-CO1\t3\n",
    "gene;score\nCD4;1,5\nHLA-A;2,5\nMT-CO1;3,5\n",
    '"";"x";"p"\n"1";"CD4";0,5\n"2";"HLA-A";0,5\n"3";"MT-CO1";0,5\n',  # write.csv2
    '"score"\n"CD4" 1\n"HLA-A" 2\n"MT-CO1" 3\n',
    ",feature_type,chromosome\nCD4,gene,X\nHLA-A,gene,6\nMT-CO1,gene,1\n",
    ',about\nCD4,"a; b, c"\nHLA-A,d\nMT-CO1,"e; f, g"\n',
    "CD4\tHLA-A\tMT-CO1",
    "foo,score\nCD4,1\nHLA-A,2\nMT-CO1,3\n",
]


@pytest.mark.parametrize("text", SAVED)
def test_a_list_reads_the_same_however_it_was_saved(text):
    assert read(text) == GENES


@pytest.mark.parametrize("title", ["Table 1", "Table 1,,", "# hvg", "T cells, day 3", "Table 1\n\nSorted by score"])
@pytest.mark.parametrize("text", [text.lstrip("\ufeff") for text in SAVED if text.count("\n") > 1])
def test_a_title_is_passed_over_or_named_and_is_never_a_gene(title, text):
    try:
        outcome = read(f"{title}\n{text}")
    except InputError as error:
        outcome = str(error)
    assert outcome == GENES or (isinstance(outcome, str) and "title" in outcome)


def test_a_title_of_one_word_is_known_by_the_heading_under_it():
    with pytest.raises(InputError, match="a title, 'Tcells'"):
        read("Tcells\ngene\nCD4\nHLA-A\n")


@pytest.mark.parametrize("genes", [("IDS", "VARS", "CD4"), ("CD3 protein", "CD4 protein"), ("920", "0", "925")])
def test_genes_that_look_like_a_heading_or_a_title_are_kept(genes):
    assert read("\n".join(genes)) == genes


@pytest.mark.parametrize(
    ("text", "encoding", "words"),
    [
        ("\n \n", "utf-8", "is empty"),
        ("id,symbol\nENSG1,CD4\nENSG2,CD8A\n", "utf-8", "one has 'ENSG1', and one 'CD4'"),
        ("CD4\nCD8A\n", "utf-16", "in UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_for_sure_is_refused(text, encoding, words):
    with pytest.raises(InputError, match=words):
        read(text, encoding)
