"""Model-written lists of telling words.

The model learns one weight for a whole list, so a word counts though no training row has it.
Each also marks the words that lie near it in the embedding, which carries a list into other
languages.
"""

# Names that are rare outside programming.
_TECHNOLOGIES = """
abap ahk airflow ajax angular angularjs ansible arduino asp asyncio autohotkey awk axios bash
beautifulsoup bigquery blazor bootstrap boto c# c++ centos chmod clang cli clickhouse clojure
cmake cobol colab conda cors cpp cron crontab csharp css cuda databricks dataframe dataframes
dax dbt debian delphi django docker dockerfile dotnet dplyr dynamodb elasticsearch emacs eslint
esp fastapi ffmpeg firebase firestore flask flutter fortran fpga gcc gdscript ggplot git github
gitlab glsl godot golang gradio gradle grafana graphql grep grpc gtk hadoop haskell hlsl html
huggingface intellij iptables javafx javascript jax jdbc jdk jenkins jest jpa jquery js jsx
junit jupyter jvm jwt keras kivy kotlin kubectl kubernetes langchain laravel leetcode linq llvm
lodash lua luau makefile mariadb matlab matplotlib maven mockito mongodb mongoose mql mssql
mybatis mysql neovim nestjs nextjs nginx nodejs np npm npx nuget numpy nuxt oauth ocaml opencv
opengl openssl pandas pd perl php pinescript pip playwright plotly plsql plt pnpm posix postgres
postgresql powershell prisma protobuf puppeteer py pycharm pydantic pygame pypi pyqt pyside
pyspark pytest python pytorch qt rabbitmq reactjs redis redux regex regexp rxjs sass scala
scikit scipy scrapy scss sdk seaborn sed selenium serde simulink sklearn solidity springboot sql
sqlalchemy sqlite ssh stata stm streamlit sudo supabase svelte swiftui symfony sympy systemctl
systemd tailwind tailwindcss tampermonkey tensor tensorflow terraform threejs tidyverse tkinter
tokio tomcat toml ts tsql tsx typescript ubuntu uikit uniapp unittest unix userscript vb vba vbs
venv verilog vhdl vim vite vlookup vscode vue vuejs vulkan wasm webgl webpack websocket winforms
wpf xamarin xaml xcode xgboost xlookup xml xpath xslt yaml yml zsh
"""

# Words of programmers' own.
_JARGON = """
algoritmo append args array arraylist arrays async attributeerror await backend bool boolean
buffer bytes cache callback checkbox code codes codigo compilation compile compiler compiles
compiling concatenate config const constructor consulta coroutine cout crud csv datetime debug
debugger debugging decorator def deserialize dict directories div dom dropdown elif endpoint
enum exception exceptions filename flexbox fonction foreach frontend func getter goroutine gui
hashmap href iframe importerror indexerror inheritance init instantiate int iostream iterate
iterator keyerror kwargs lambda linux localhost macro malloc middleware mock monorepo mutex
namespace nan navbar null nullpointerexception nullptr onclick orm parse parser parsing pointer
pointers printf println programa props pseudocode rebase recursion recursive recursively
refactor repo runtime scrape scraper scraping segfault serialize shader skript snippet snippets
stacktrace stderr stdin stdio stdout strings struct subclass subdirectory subquery substring
syntax syntaxerror terminal textbox timestamp traceback tuple tuples typeerror undefined
useeffect usestate utf valueerror varchar viewport void webhook
código запрос код массив программу сервер скрипт
функцию エラー コード プログラム 代码 前端 变量 后端 命令 変数 字段 字符串 実装 循环
报错 指针 按钮 接口 控件 插件 数据库 数组 服务器 框架 源码 爬虫 程序 程式 算法 索引 线程
组件 缓存 编程 编译 脚本 语句 调用 调试 遍历 部署 配列 配置 页面 구현 오류 코드 함수
コマンド スクリプト クエリ メソッド アルゴリズム ディレクトリ 引数 戻り値 文字列 再帰 関数
파이썬 자바 알고리즘 프로그램 코딩 변수 배열 문자열 쿼리 명령어 스크립트 컴파일
디버깅 복잡도 에러
โค้ด ฟังก์ชัน โปรแกรม สคริปต์ สตริง อัลกอริทึม ลูป คลาส
"""

# Words of programming that have other uses too.
_COMPUTING = """
algorithm android api app argument aws azure binary bot branch bug button char class click
client column columns command commit component container dart database dataset deploy dictionary
directory error errors excel express file files float folder framework function functions hash
header http implement implementation import index input install integer interface java json
julia kafka library list login loop loops merge method module node object output package
parameter plot plugin print program programming query queue rails react return returns row rows
ruby rust schema script scripts server shell sort spark spring stack string swift table thread
token unity unreal url variable variables widget wordpress
"""

# Words of mathematics, and of LaTeX.
_MATHEMATICS = """
abelian algebra angle arithmetic berechne bijection binomial boxed calcula calculate calcule
calculus cdot circle circumference coefficient compute cone consecutive converge convergence
converges cos countable cylinder decimal denominator derivative determinant deviation diameter
differential differentiate digits diverges divided divisible divisor divisors dx eigenvalue
eigenvalues eigenvectors ellipse equation equations evaluate exponent factorial frac fraction
fractions gcd geometric geq gleichung hexagon homomorphism hypotenuse inequality infty integers
integral integrate isomorphic lcm lemma leq ln logarithm manifold mathbb matrices matrix median
mod modulo multiplied numerator parabola parallelogram perimeter permutations perpendicular pi
poisson polygon polynomial prime primes probabilidad probabilidade probability proof prove
quadratic quotient radius ratio rectangle rectangular remainder resolva resuelve simplify sin
solve sqrt squared subgroup tan tangent theorem theta topology trapezoid triangle variance
vectors vertices
ecuación tính équation вероятность интеграл найдите
площадь реши треугольник уравнение 三角形 不等式 乘 体积 函数
分数 半径 周长 圆柱 导数 小数 数列 整数 方程 方程式 概率 正方形 求 求め 直径 矩阵 確率
积分 等于 计算 证明 长方形 除以 面积 面積 방정식 확률
証明 積分 微分 不等式 因数 最大値 부등식 적분 미분 증명 삼각형 수열 행렬 넓이 둘레 구하
계산 정수 자연수 สมการ จงหา คำนวณ พิสูจน์
"""

# Words of word problems.
_QUANTITIES = """
altogether apples area average berapa bought buys cm combien cost costs dollars each equally
fewer gave half hours kg km left liters many marbles meters miles minutes much per percent
percentage price quantas quantos remain remaining sells sold speed spent sum times total twice
viele volume
Hỏi cuántos mỗi nhiêu сколько 一共 倍 元 几 剩下 千克 千米 厘米 吨
多少 平均 每 比 米 还剩 몇 얼마
いくら いくつ 何個 何人 何歳 何日 何分 何枚 何本 何時間 合計 残り 半分 全部で ドル ずつ
모두 남은 평균 개수 합계 할인 กี่ เท่า เหลือ ราคา บาท ครึ่ง รวม
"""

# Words of prompts that offer tools.
_AGENTS = """
action actions agent apis arguments available call calling calls commands description
ferramentas functions herramientas invoke observation outils parameters params plugins
properties required thought tool toolbox tools werkzeuge
инструменты ツール 参数 工具 插件 调用 도구
"""

# Words of prose and conversation.
_WRITING = """
advantages advice article benefits blog book business caption career chapter character
characters cons culture dialogue diet email essay ethical famous fanfic feel grammar health
history ideas impact importance interview joke letter love lyrics marketing meaning movie music
novel opinion paragraph paraphrase philosophy poem poems politics post pros recipe recommend
relationship religion resume rewrite roleplay scene sentence slogan society song speech story
strategy suggest summarize summary symptoms tips tone translate travel trip tweet who
рассказ сочинение 介绍 作文 历史 小说 建议 影响 意义 推荐 故事 文化 文案
文章 翻译 论文 诗
物語 エッセイ 記事 旅行 歴史 意見 要約 翻訳 段落 詩 소설 여행 역사 문화 요약 번역
문장 추천 이야기 사회
กลอน นิทาน เที่ยว แนะนำ สรุป แปล บทความ ย่อหน้า
"""

# Words that ask for a changed copy.
_EDITING = """
add change clean convert copy correct corrected corrige corrija edit exactly extract fix format
grammar improve keep korrigiere modify optimize polish proofread quote refactor reformat remove
rename repeat replace revise rewrite spelling typo typos unchanged update verbatim
sửa исправ 优化 修改 修正 原文 提取 润色 纠正 重复 수정
"""

CUES = (
    _TECHNOLOGIES.split(),
    _JARGON.split(),
    _COMPUTING.split(),
    _MATHEMATICS.split(),
    _QUANTITIES.split(),
    _AGENTS.split(),
    _WRITING.split(),
    _EDITING.split(),
)
