import json
import random
from pathlib import Path

import pytest

import warptune
from warptune.inputs.files import read_workloads
from warptune_schemas.workload import parse_workload

FIRST = {"op": "matmul", "m": 260, "n": 4096, "k": 14336, "dtype": "float16", "epilogue": ["bias", "relu"]}
SECOND = {"op": "matmul", "m": 1, "n": 16, "k": 1024, "dtype": "int8"}
CSV = "op,m,n,k,dtype,epilogue\nmatmul,260,4096,14336,float16,bias+relu\nmatmul,1,16,1024,int8,\n"
FIXTURES = Path(__file__).parent / "fixtures" / "inputs"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
LINES = f"{json.dumps(FIRST)}\n{json.dumps(SECOND)}\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "workloads.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_workloads(path, **options)

    return read


SAME = {
    "list": json.dumps([FIRST, SECOND], indent=1),
    "groups": json.dumps({"batch": [FIRST], "other": SECOND}),
    "records": json.dumps([{"id": "a", "workload": FIRST}, {"workload": SECOND, "vendor_us": 3}]),
    "lines": LINES,
    "lines from Windows": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "lines with comments": f"# shapes\n{LINES}// the end\n",
    "csv": CSV,
    "byte-order mark and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "UTF-16 and tabs": CSV.replace(",", "\t").encode("utf-16"),
    "UTF-16 with no mark": CSV.encode("utf-16-be"),
    "UTF-32": CSV.encode("utf-32"),
    "Windows-1252 spaces": CSV.replace("14336", "14\u00a0336").encode("cp1252"),
    "a Japanese title": ("行列の、サイズ\n" + CSV).encode("shift_jis"),
    "a title that names fields": "sizes m n k\n2024-01-02\n" + CSV,
    "spaces": CSV.replace(",", "   "),
    "UTF-8 with a line from Windows": "Größe\n".encode()
    + CSV.replace("14336", "14\u00a0336").encode("cp1252"),
    "spaces, and a comma in a heading": CSV.replace(",", " ").replace("epilogue", "epilogue Time(ms,mean)"),
    "semicolons": "sep=;\n" + CSV.replace(",", ";").replace("+", ", "),
    "title": ("Größen, Modell 7\nsizes are m, n, k\n,,,,,\n" + CSV).encode("cp1252"),
    "blank rows": CSV.replace("\n", "\n,,,,,\n\n"),
    "capitals and spaces": CSV.upper().replace(",", " , "),
    "repeated header": CSV.replace("matmul,1,", "op,m,n,k,dtype,epilogue\nmatmul,1,"),
    "thousands": CSV.replace("4096", '"4,096"').replace("14336", "14\u00a0336"),
    "German numbers": CSV.replace(",", ";").replace("4096", "4.096").replace("260", "260,0"),
    "exponent": CSV.replace("260", "2.60E+02").replace(",1,", ",1E+00,"),
    "no op": "M,N,K,DType,Epilogue,Notes\n260,4096,14336,fp16,bias relu,x\n1,16,1024,i8,-,\n",
    "data frame": ",m,n,k,dtype,epilogue\n0,260.0,4096,14336,half,\"['bias', 'relu']\"\n1,1,16,1024,int8,\n",
    "Markdown": "|m|n|k|dtype|epilogue|\n|---|---|---|---|---|\n"
    "|260|4096|14336|fp16|bias,relu|\n|1|16|1024|int8||",
}


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_same_workloads(read, form):
    assert [entry.workload for entry in read(SAME[form])] == [parse_workload(FIRST), parse_workload(SECOND)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-32"])
def test_names_survive_their_encoding_however_unlike_prose(read, encoding):
    words = ["ÅÄÖ", "\u00d72", "°", "µs", "€", "Größe", "a\u2013b", "x"]
    rng = random.Random(0)
    for _ in range(50):
        names = rng.choices(words, k=rng.randint(1, 5))
        text = "m|n|k|dtype|name\n" + "".join(f"8|4096|64|fp16|{name}\n" for name in names)
        assert [entry.names[0] for entry in read(text.encode(encoding))] == names


def test_a_table_may_mix_ops(read):
    listing = read(
        "Group;Count;Op;M;N;K;Widths;Batch;Height;Width;In Channels;out-channels;Kernel;Padding;DType\n"
        "a;3;matmul;1..512;8;8;;;;;;;;;int8\n"
        "b;;conv2d;;;;;2;9;9;3;4;3x1;0,0;bf16\n"
        "b;;matmul_chain;64;;16;64,128;;;;;;;;fp16\n"
    )
    assert [(entry.group, entry.count, str(entry.workload)) for entry in listing] == [
        ("a", 3, "matmul [1..512]x8x8 int8"),
        ("b", 1, "conv2d 2x9x9 3->4 bfloat16 kernel=(3,1)"),
        ("b", 1, "matmul_chain 64x16->64->128 float16"),
    ]


def test_a_table_takes_gates_invariance_and_a_range_of_images(read):
    listing = read(
        "m,n,k,epilogue,Batch Invariant,batch,h,w,cin,cout,kernel,dtype\n"
        "1..8,16,32,bias+swiglu,TRUE,,,,,,,bf16\n,,,,,1..64,9,9,3,4,3,half\n"
    )
    matmul, conv = (entry.workload for entry in listing)
    assert (matmul.steps, matmul.batch_invariant, str(conv.span)) == (("bias", "swiglu"), True, "[1..64]")
    assert read(json.dumps(listing.to_json())) == listing


def test_heads_belong_to_attention_or_to_a_matmuls_rotary_step(read):
    listing = read(
        "m,n,k,epilogue,heads,kv_heads,queries,keys,head_dim,dtype\n"
        "2,128,16,rotary,,1,,,32,bf16\n,,,,4,2,1,1..64,32,bf16\n"
    )
    assert [entry.workload.op for entry in listing] == ["matmul", "attention"]


def test_a_table_limits_the_size_of_attention(read):
    listing = read("op,heads,queries,keys,size,head_dim,dtype\nattention,4,1..64,1..64,1..512,32,bf16\n")
    assert (str(listing[0].workload.span), listing.notices) == ("[1..512]", ())


def test_dtype_fills_in_only_where_none_is_given(read):
    listing = read("m,n,k,dtype\n1,2,3,\n1,2,3,int8\n", dtype="bf16")
    assert [entry.workload.dtype for entry in listing] == ["bfloat16", "int8"]


def test_a_workload_may_carry_its_count_and_name(read):
    (entry,) = read(json.dumps([SECOND | {"count": 4, "Name": "head"}]))
    assert (entry.workload, entry.count, entry.names) == (parse_workload(SECOND), 4, ("head",))


def test_a_listing_survives_its_own_json(read):
    listing = read("name,group,count,m,n,k,dtype\nhead,decode,4,1,2,3,int8\n")
    assert read(json.dumps(listing.to_json())) == listing


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.replace("260", "1.000"), "line 2: m: '1.000' could be a decimal or 1000"),
        (CSV.replace(",", ";").replace("260", "1,000"), "line 2: m: '1,000' could be a decimal or 1000"),
        (CSV.replace("4096", "4.10E+03"), "line 2: n: .* may have lost digits"),
        (CSV.replace("4096", "4,096"), "line 2: cell 7 .* is under no heading"),
        (CSV.replace("matmul,1,", "#REF!,1,"), "line 3: op"),
        (CSV.replace(",n,", ",M,"), "line 1: column m is given twice"),
        (CSV.replace("epilogue", "epilog"), "line 1: unknown column 'epilog'"),
        ("title\n\n" + CSV.replace(",16,", ",0,"), "line 5: n: must be greater"),
        ("matmul,1,2,3,int8\n", "line 1: neither JSON nor a table with a header row"),
        ("op,m,n,k,dtype\n", "holds no workload"),
        ("", "holds no workload"),
        ("[]", "holds no workload"),
        (LINES + '{"op": "matmul",}\n', "line 3, column 1[67]: malformed JSON"),
        (LINES.replace("int8", "int7"), "line 2: dtype"),
        ('{"op": "matmul", "m": 1, "m": 2}', "'m' is given twice"),
        (json.dumps({"small": [SECOND, {**SECOND, "q": 1}]}), "group 'small', item 2: q: unknown field"),
        (
            '{"m": 1, "n": 1, "k": 1, "dtype": "int8"}',
            "op is matmul, conv2d, ",
        ),
        (json.dumps({"workload": SECOND, "count": 0}), "count must be 1 or more"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        (
            json.dumps({"workload": SECOND, "epilogue": ["relu"], "cuont": 4}),
            'epilogue: stands beside "workload", .*; cuont: unknown field; call it count',
        ),
        (json.dumps({"workload": SECOND, "m": 2}), "m: stands beside"),
        ("m,n,k,dtype,bias\n1,2,3,half,maybe\n", "line 2: bias: must be true or false"),
        ("m,n,k\n1,2,3\n", r"line 2: dtype: is required \(--dtype gives one\)"),
        ("m,n,k,dtype,out_dtpye\n1,2,3,half,f32\n", "call it out_dtype"),
        ("m,n,k,dtype,layout\n1,2,3,half,NT\n", "NT may be meant in rows or in columns"),
        ("batch,h,w,cin,cout,kernel,pad_h\n1,9,9,3,4,3,1\n", "give both padding_h and padding_w"),
        ("B,batch,m,n,k,dtype\n1,1,1,2,3,half\n", "column batch is given twice"),
        ("[project]\nname = 'x'\n", "reads JSON, .* config.json, a cuBLASLt log and TunableOp"),
        ("[2026-01-02 10:00:00] INFO started\n", "warptune reads JSON"),
        ("{\\rtf1 shapes}", "malformed JSON.*; warptune reads JSON"),
        ('{"name": "a package", "version": "1"}', "warptune reads JSON"),
        (b"GGUF\x03\x00\x00\x00" + bytes(range(256)), "is not text; warptune reads"),
        (b"PK\x03\x04rest", "save it as CSV"),
        (b"\x7fELF\x02\x01\x00\x00", "is not text"),
    ],
)
def test_a_bad_file_names_the_place_and_the_cause(read, content, message):
    with pytest.raises(warptune.InputFileError, match=message):
        read(content)


def test_the_benchmark_suite_is_a_workload_file():
    path = Path(__file__).parents[2] / "benchmarks" / "suite.json"
    groups = json.loads(path.read_text())
    assert [entry.group for entry in warptune.workloads(path)] == [
        name for name in groups for _ in groups[name]
    ]


@pytest.mark.parametrize("name", EXPECTED)
def test_sample_files(name):
    listed = [
        entry.workload.model_dump() | {"count": entry.count} for entry in warptune.workloads(FIXTURES / name)
    ]
    wanted = [
        {field: tuple(value) if field == "epilogue" else value for field, value in item.items()}
        for item in EXPECTED[name]
    ]
    assert [{field: got[field] for field in item} for got, item in zip(listed, wanted, strict=True)] == wanted


@pytest.mark.parametrize(
    ("table", "workload", "ignored"),
    [
        (
            "cu_num,M,N,K,bias,dtype,outdtype,splitK,us,kernelName\n80,8,16,32,True,torch.half,torch.float32,0,1.5,a",
            "matmul 8x16x32 float16->float32 bias",
            "cu_num, splitK, us, kernelName",
        ),
        (
            "transA,transB,batch_count,m,n,k,a_type,c_type,d_type,Gflops\nT,N,2,16,8,32,bf16_r,bf16_r,f32_r,9",
            "matmul 8x16x32 bfloat16->float32 batch=2",
            "c_type, Gflops",
        ),
        (
            "m;n;k;trans_a;trans_b;precision;Time (ms, mean)\n8;16;32;true;false;fp16;0,25",
            "matmul 8x16x32 float16 km,kn",
            "Time (ms, mean)",
        ),
        (
            "op,M,N,K,dtype,has_bias,activation,kernel\ngemm,8,16,32,bf16,1,gelu,128x64_tn",
            "matmul 8x16x32 bfloat16 bias+gelu",
            "kernel",
        ),
        (
            "batch_size,H,W,C_in,C_out,kernel_size,pad,dtype,ms\n2,9,9,3,4,3,1,half,0.1",
            "conv2d 2x9x9 3->4 float16 kernel=3 padding=1",
            "ms",
        ),
        (
            "B,M,N,K,q_dtype_w,kernelId,GROUP_M,weight,match\n2,8,16,32,torch.int8,1,8,0.5,yes",
            "matmul 8x16x32 int8 batch=2",
            "kernelId, GROUP_M, weight, match",
        ),
        (
            "[0]:transA,transB,m,n,k,alpha,stride_a,beta,a_type,b_type,d_type,activation_type,bias_vector\n"
            "  T,N,16,8,32,1,512,0,f16_r,f16_r,f16_r,relu,1",
            "matmul 8x16x32 float16 bias+relu",
            "stride_a",
        ),
        (
            "m,n,k,A,B,C,D,alpha,beta\n16,8,32,f16:row,f16:column,f32:column,f32:column,1,0",
            "matmul 8x16x32 float16->float32",
            "C",
        ),
        (
            "m,n,k,A,B,C,D,alpha,beta\n8,16,32,f16:row,f16:row,f16:row,f16:row,2,0.5",
            "matmul 8x16x32 float16 mk,kn tensor_scale+scaled_residual",
            "C",
        ),
        (
            "N,C,H,W,K,R,S,pad_h,pad_w,stride_h,stride_w,dtype,ms\n2,3,9,7,4,3,1,1,0,2,2,half,0.1",
            "conv2d 2x9x7 3->4 float16 kernel=(3,1) stride=2 padding=(1,0)",
            "ms",
        ),
        (
            "tokens,in_features,out_features,dtype,precision\n8,32,16,half,0.001",
            "matmul 8x16x32 float16",
            "precision",
        ),
    ],
)
def test_tables_of_other_tuners(read, table, workload, ignored):
    listing = read(table)
    assert [str(entry.workload) for entry in listing] == [workload]
    assert listing.notices[0] == f"these columns are ignored: {ignored}"


def test_a_row_with_types_that_no_workload_has_says_so(read):
    listing = read("m,n,k,a_type,b_type\n1,2,3,half,int8\n1,2,3,float8_e4m3fnuz,float8_e4m3fnuz\n")
    assert [entry.workload.dtype for entry in listing] == ["float16", "float8_e4m3fn"]
    assert listing.remarks() == [
        "approximated line 2: it multiplies float16 and int8, where the workload has one type for both",
        "approximated line 3: its dtype is float8_e4m3fnuz, where the workload's is float8_e4m3fn",
    ]


def test_results_beside_a_workload_are_named(read):
    listing = read(json.dumps({"workload": SECOND, "dtype": "i8", "winner": "ours", "id": "a"}))
    assert listing.notices == ("these fields beside a workload are ignored: dtype, winner",)


@pytest.mark.parametrize(("name", "message"), [("big.csv", "is over 128 MiB"), ("big.onnx", "end at 2 GB")])
def test_a_huge_file_is_refused_without_being_read_whole(tmp_path, name, message):
    with (tmp_path / name).open("wb") as file:
        file.truncate(3 * 2**30)
    with pytest.raises(warptune.InputFileError, match=message):
        warptune.workloads(tmp_path / name)


def test_a_folder_with_no_config_lists_the_kinds(tmp_path):
    with pytest.raises(warptune.InputFileError, match=r"no config\.json; warptune reads"):
        warptune.workloads(tmp_path)
