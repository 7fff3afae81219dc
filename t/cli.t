#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# What the commands do without a server.

use lib 't/lib';
use Path::Tiny 'tempdir';
use Test::More;
use MHA::ManagerUtil;
use MHA::NodeUtil;
use Regent::Test::Process;
use Regent::Test::Util qw(checkout run_or_die);

my $directory = tempdir;
my $config    = $directory->child('app.cnf');
my $original =
    "# ours\r\n[server default]\r\nmanager_workdir=$directory # here\r\n\r\n[server2]\r\nhostname=127.0.0.1\r\nport=1\r\n\r\n# the other\r\n[server1]\r\nhostname=127.0.0.1\r\nport=2\r\n";
$config->spew_raw($original);

sub run (@command) { return Regent::Test::Process->start($directory, \@command)->finish }

subtest 'help' => sub {
    my @verbs =
        map { lc $_->basename('.pm') =~ s/(?<=.)([A-Z])/-$1/gr } checkout->child('lib/Regent/Command')->children;
    like run('regent', '--help')->stdout, qr/^ +$_ /m, "$_ is listed" for @verbs;
    like run('regent', $_, '--help')->stdout, qr/regent $_ - /, "$_ has its help" for @verbs;
    like run($_,       '--help')->stdout, qr/$_ - /, "$_ has its help"
        for map { $_->basename } checkout->child('bin')->children;
    my $complete =
        'source packaging/regent.bash; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _regent bin/regent; echo "${COMPREPLY[@]}"';
    is run_or_die('bash', '-c', $complete, qw(bash regent sw)),          "switch\n",          'bash completes commands';
    is run_or_die('bash', '-c', $complete, qw(bash regent switch --ki)), "--kill-blockers\n", 'and options';
};

subtest 'bad usage exits 2, and names the remedy' => sub {
    my @cases = (
        [qr/unknown command 'chek'/,   'chek'],
        [qr/--conf FILE/,              'status'],
        [qr/unknown option: force/i,   'failover', '--force'],
        [qr/cannot read the config/,   'check',    '--conf', "$directory/none"],
        [qr/use one of 127.0.0.1:2/,   'switch',   '--conf', $config, '--to',     'db9'],
        [qr/--for takes a time/,       'pause',    '--conf', $config, '--for',    'lunch'],
        [qr/--listen takes HOST:PORT/, 'monitor',  '--conf', $config, '--listen', '80'],
    );
    for my $case (@cases) {
        my ($message, @arguments) = @$case;
        my $command = run('regent', @arguments);
        is $command->exit_code, 2, "regent $arguments[0]";
        like $command->stderr, $message, "says $message";
    }
    is run('regent', 'status', '--json')->json->{exit}, 2, 'also as JSON';
};

subtest 'stored formats' => sub {
    is run('regent', 'pause', '--conf', $config)->exit_code, 0, 'a pause needs no server';
    my $state = $directory->child('app.regent/state.json');
    like $state->slurp, qr/"format":1/, 'the state carries its version';
    $state->edit(sub { s/"format":1/"format":2/ });
    like run('regent', 'resume', '--conf', $config)->stderr, qr/format 2, from a later Regent/,
        'a later one is refused';
    like $state->slurp, qr/"format":2/, 'and left alone';
};

subtest 'masterha_conf_host keeps comments, order and line ends' => sub {
    my $edit = sub (@flags) { run('masterha_conf_host', '--conf', $config, @flags) };
    $config->chmod(oct 640);
    is $edit->(qw(--command=add --hostname=db3 --block=3), '--params=no_master=1;password=a=b')->stdout,
        "Wrote server3 entry to $config .\n", 'added';
    my $added = "$original\r\n[server3]\r\nhostname=db3\r\nno_master=1\r\npassword=a=b\r\n";
    is $config->slurp_raw,                                                       $added,            'at the end';
    is $edit->(qw(--command=add --hostname=db3 --block=3))->exit_code,           1,                 'not twice';
    is $edit->(qw(--command=add --hostname=db4 --params=no_mastr=1))->exit_code, 1,                 'no unknown key';
    is $edit->(qw(--command=delete --block=9))->stdout, "Entry server9 not found from $config .\n", 'not found';
    is $config->slurp_raw,                              $added, 'none of which changes the file';
    $edit->(qw(--command=delete --block=server2));
    is $config->slurp_raw, $added =~ s/\[server2\].*?port=1\r\n\r\n//sr,
        q{a deleted section leaves the next one's comment};
    is $config->stat->mode & oct 777, oct 640, 'the mode is kept';
};

subtest 'masterha_stop signals no process but a manager' => sub {
    $directory->child('other.master_status.health')->spew("$$\t0:PING_OK\tmaster:db1");
    like run('masterha_stop', '--app=other', "--status_dir=$directory")->stdout, qr/not running/,
        'a reused pid is not believed';
};

subtest 'the functions that hooks call' => sub {
    my $escaped = run_or_die('sh', '-c', 'printf %s ' . MHA::NodeUtil::escape_for_shell(q{a$b c'd}));
    is $escaped,                                    q{a\$b\ c'd}, 'escape_for_shell';
    is MHA::NodeUtil::unescape_for_shell($escaped), q{a$b c'd},   'unescape_for_shell';
    is_deeply [MHA::ManagerUtil::exec_system('echo said; exit 3', "$directory/a log")], [3, 0], 'exec_system';
    is $directory->child('a log')->slurp, "said\n", 'and its log';
};

done_testing;
