#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# Text that others wrote neither steers a terminal nor forges a line, whichever way it leaves Regent.

use lib 't/lib';
use Cpanel::JSON::XS 'decode_json';
use Path::Tiny qw(path tempdir);
use Test::More;
use Regent::Cluster;
use Regent::Command;
use Regent::Config;
use Regent::Operation::Report qw(plan_lines report_lines report_subject);
use Regent::Test::Process;
use Regent::Test::Util qw(program run_or_die);
use Regent::Util::Json 'public_json';
use Regent::Util::Log;
use Regent::Util::Printable 'printable';
use Regent::Web::Metrics 'metrics';

my $directory = tempdir;
my $kept      = "caf\xc3\xa9 \xe4\xb8\x9b";
my $foreign   = "$kept \e[2J \xc2\x9b2J \x9b2J \x7f \xe2\x80\xae \xe2\x80\xa8 \rFORGED \nFORGED";

sub is_harmless ($text, $where) {
    local $Test::Builder::Level = $Test::Builder::Level + 1;
    return subtest $where => sub {
        like $text,                    qr/\Q$kept/,                                          'letters are kept';
        unlike $text =~ s/\Q$kept//gr, qr/[\x00-\x09\x0b-\x1f\x7f]|\x9b|\xe2\x80[\xa8\xae]/, 'no control character';
        unlike $text,                  qr/^FORGED/m,                                         'no forged line';
    };
}

sub printed_by ($code) {
    my ($printed, $answer) = ('', "yes\n");
    local (*STDOUT, *STDIN);    ## no critic (RequireInitializationForLocalVars)
    open STDOUT, '>', \$printed or die $!;
    open STDIN,  '<', \$answer  or die $!;
    $code->();
    return $printed;
}

sub logged_by ($code, %options) {
    my $file = Path::Tiny->tempfile;
    $code->(Regent::Util::Log->new(file => "$file", %options));
    return $file->slurp_raw;
}

my $command = Regent::Command->new(verb => 'switch');
my $blocker = { id => 7, kind => 'long write', age => 2, host => 'app', user => $foreign, statements => [$foreign] };
my $plan    = { primary => 'db1:3306', blockers => [$blocker], refusals => [] };
my $record  = {
    id       => '20260101-000000.000',
    kind     => 'failover',
    outcome  => 'failed',
    started  => 1,
    error    => $foreign,
    notes    => [$foreign],
    timeline => [{ at => 0, seconds => 0, step => 'lock', text => $foreign }],
};

is_harmless printed_by(sub { $command->confirm('Switch?', plan_lines($plan)) }), 'the question of a switch';
is_harmless printed_by(sub { $command->print_result({}, "error  $foreign") }),   'the result of a command';
is_harmless logged_by(sub ($log) {
    $log->warning($foreign);
    }),
    'the log';
is_harmless logged_by(sub ($log) { $log->info('watching') }, name => $foreign),   q{a cluster's name in the log};
is_harmless join("\n", report_subject($foreign, $record), report_lines($record)), 'a report';
is_harmless public_json({ error => $foreign }),                                   'JSON';
is_harmless metrics([{ cluster => $foreign, ok => 1, blockers => [], servers => [], monitor => { state => 'x' } }]),
    'the metrics';

is printable("a\tb\e[0m\xff"),     "a b<U+001B>[0m\xef\xbf\xbd", 'what was there can still be seen';
is printable(printable($foreign)), printable($foreign),          'filtering twice changes nothing';
is printable("\x{4e1b}\x{202e}"),  "\xe4\xb8\x9b<U+202E>",       'characters are taken as well as bytes';
is decode_json(public_json(["\e\xc2\x9b\n\xe2\x80\xae"]))->[0], "\e\x9b\n\x{202e}", 'JSON still carries the exact text';
like logged_by(sub ($log) {
    $log->report("subject\n  body");
    }),
    qr/subject\n  body\n/, 'a report keeps its own lines';

for my $program (['regent', 'check'], ['masterha_check_repl']) {
    my $run = Regent::Test::Process->start($directory, [@$program, "--conf=$directory/$foreign"]);
    is_harmless $run->finish->stderr, "an error of @$program";
}

is_harmless(Regent::Test::Process->start($directory, ['regent', $foreign])->finish->stderr, 'an unknown command');
is_harmless(Regent::Test::Process->start($directory, ['regent-node', 'prefetch', $foreign])->finish->stderr,
    'an error of regent-node');

SKIP: {
    my $node      = program('node') // skip 'needs Node.js', 1;
    my $functions = path('lib/Regent/Web/public/dom.js')->slurp_raw;
    my $document  = 'const document = { createElement: () => ({ append: (text) => process.stdout.write(text) }) };';
    my $shown     = run_or_die($node, '-e', "$document $functions element('p', '', ${\ public_json([$foreign], 1)})");
    is $shown, printable($foreign), 'the page filters alike';
}

my $config = $directory->child('app.cnf');
$config->spew(<<"CNF");
[server default]
alert_script=printf %s > $directory/alert
[server1]
hostname=127.0.0.1
[server2]
hostname=127.0.0.2
CNF
my $cluster = Regent::Cluster->new(config => Regent::Config->load("$config", global => '/dev/null'));
$cluster->alert(refusal => $foreign);
$cluster->alerts->when_sent->get;
is_harmless $directory->child('alert')->slurp_raw, 'an alert';

done_testing;
