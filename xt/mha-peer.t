#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# The same scripted runs against MHA and against Regent's masterha_* commands must give the same exit codes, hook
# arguments, flag files and topology.

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Mha;

sub script ($is_mha, $gtid) {
    my $box = sandbox(Regent::Test::Mha::sandbox_options(
        gtid     => $gtid,
        size     => 4,
        sections => { server3 => { candidate_master => 1 } }
    ));
    my ($one, $two, $three, $four) = $box->databases;
    Regent::Test::Mha::prepare($box)->write_config(
        $box->hook('shutdown_script', '[ "$1" = --command=status ] || exit 10'),
        map { $box->hook($_) }
            qw(master_ip_failover_script master_ip_online_change_script report_script secondary_check_script)
    );
    my %name  = map { ($_->port => $_->name, $_->host->ssh_port => 'ssh of ' . $_->name) } $box->databases;
    my $plain = sub ($text) {
        $text =~ s/\Q${\ $box->directory}\E/DIR/gr =~ s/pid:\d+/pid/r =~ s/\b(\d{5})\b/$name{$1} \/\/ $1/ger;
    };
    my $start = sub ($name, @rest) {
        $is_mha
            ? Regent::Test::Mha::command($box, $name, '--conf', $box->config, @rest)
            : $box->command($name, '--conf', $box->config, @rest);
    };
    my ($seen, @steps) = (0);
    my $note = sub ($what, $process, %options) {
        my ($exit, @calls) = ($process->exit_code, $box->hook_calls);
        my @live = grep { $_->pid } $box->databases;
        push @steps, {
            what   => $what,
            exit   => $exit,
            stdout => $options{stdout} && $plain->((split /^/, $process->stdout)[-1]),
            hooks  => [
                map {
                    $plain->(join ' ', map { s/\A(--body)=.*/$1/sr } @$_)
                } @calls[$seen .. $#calls]
            ],
            flags => [
                sort map { $_->basename }
                grep { $_->exists } map { $box->directory->child("work/app.failover.$_") } qw(complete error)
            ],
            servers => [
                map {
                    my $status = $_->replication;
                    $plain->(
                        join ' ', $_->name,
                        $_->is_writable ? 'writable'                                  : 'read-only',
                        $status         ? @$status{qw(Master_Port Slave_SQL_Running)} : ()
                    )
                } @live
            ],
        };
        $seen = @calls;
        note "== $what: $exit\n", $process->output if $ENV{VERBOSE};
    };
    my $await_ping = sub ($manager) {
        $manager->await_output(qr/Ping\(SELECT\) succeeded/);
        wait_until 'the status is PING_OK', sub { $start->('masterha_check_status')->exit_code == 0 };
    };
    my @alive = qw(--master_state=alive --orig_master_is_new_slave --new_master_host=127.0.0.1);
    my $dead  = sub ($database)
    { ('--master_state=dead', '--dead_master_host=127.0.0.1', '--dead_master_port=' . $database->port) };

    $note->('check',          $start->('masterha_check_repl'),   stdout => 1);
    $note->('stopped status', $start->('masterha_check_status'), stdout => 1);
    $note->('needless stop',  $start->('masterha_stop'),         stdout => 1);
    $two->sql('STOP SLAVE SQL_THREAD');
    $note->('check with a stopped applier', $start->('masterha_check_repl'), stdout => 1);
    $note->(
        'switch with a stopped applier',
        $start->('masterha_master_switch', @alive, '--new_master_port=' . $two->port, '--interactive=0')
    );
    $two->sql('START SLAVE');
    $note->('failover of a live primary',  $start->('masterha_master_switch', $dead->($one), '--interactive=0'));
    $note->('switch with an unknown flag', $start->('masterha_master_switch', @alive,        '--bogus'));

    my $manager = $start->('masterha_manager');
    $await_ping->($manager);
    $note->('running status', $start->('masterha_check_status'), stdout => 1);
    $note->(
        'switch under a manager',
        $start->('masterha_master_switch', @alive, '--new_master_port=' . $two->port, '--interactive=0')
    );
    my $stop = $start->('masterha_stop');
    $note->('stopped manager', $manager);
    $note->('stop', $stop, stdout => 1);

    $note->(
        'declined switch',
        $start->('masterha_master_switch', @alive, '--new_master_port=' . $two->port, { input => "yes\nno\nno\n" })
    );
    $note->(
        'online switch',
        $start->('masterha_master_switch', @alive, '--new_master_port=' . $two->port, { input => "yes\n" x 3 })
    );
    insert_rows($two, 5);
    $box->await_replicas($two, $one, $three, $four);

    $manager = $start->('masterha_manager', '--remove_dead_master_conf');
    $await_ping->($manager);
    $two->crash;
    $note->('automatic failover', $manager);
    push @steps, [$box->config->slurp =~ /^\[(server\d)\]/mg];
    insert_rows($three, 5);
    $box->await_replicas($three, $one, $four);

    $three->crash;
    $note->('second failover too soon', $start->('masterha_master_switch', $dead->($three), '--interactive=0'));
    $note->(
        'declined failover',
        $start->('masterha_master_switch', $dead->($three), '--ignore_last_failover', { input => "no\n" })
    );
    $note->(
        'manual failover',
        $start->('masterha_master_switch', $dead->($three), '--ignore_last_failover', '--interactive=0')
    );
    push @steps, [map { $_->value('SELECT COUNT(*) FROM app.writes') } $one, $four];

    $four->crash;
    $note->('start with a dead replica', $start->('masterha_manager'));
    return @steps;
}

for my $gtid (grep { ($ENV{GTID} // $_) == $_ } 0, 1) {
    subtest $gtid ? 'GTID' : 'file/position' => sub {
        my ($mha, $regent) = map { [script($_, $gtid)] } 1, 0;
        is_deeply $regent->[$_], $mha->[$_], ref $mha->[$_] eq 'HASH' ? $mha->[$_]{what} : 'config and data'
            or diag explain $regent->[$_], $mha->[$_]
            for 0 .. $#$mha;
    };
}

subtest 'Regent and MHA never both act' => sub {
    my $box = Regent::Test::Mha::prepare(sandbox(Regent::Test::Mha::sandbox_options(gtid => 1)));
    my ($primary, $winner, $other) = $box->databases;
    my $mha_manager = sub {
        Regent::Test::Mha::command($box, 'masterha_manager', '--conf', $box->config,
            "--workdir=${\ $box->directory}/mha");
    };
    my $monitor = $box->monitor;
    is $mha_manager->()->exit_code, 1, 'MHA does not start beside a monitor';
    $monitor->stop;

    my $mha = $mha_manager->()->await_output(qr/Ping\(SELECT\) succeeded/);
    like $box->regent('switch', '--yes')->stderr, qr/an MHA manager holds the lock/, 'Regent does not switch under MHA';
    $monitor = $box->start_regent('monitor')->await_output(qr/an MHA manager holds the lock; standing by/);
    $primary->crash;
    my $exit = $mha->exit_code;
    wait_until 'Regent watches the new primary', sub { $box->regent('status', '--json')->json->{primary_healthy} };
    is scalar(grep { $_->{opened} } $box->history) + ($exit == 1 ? 0 : 1), 1, 'exactly one of them failed over';
    is_intact($box, primaries => [$winner], replicas => [$other]);
};

done_testing;
