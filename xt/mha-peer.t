#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# The same scripted runs against MHA and against Regent's masterha_* commands must give the same exit codes, hook
# arguments, flag files and topology.

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Layout qw(lay_out layout_of);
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

my @MODES = grep { ($ENV{GTID} // $_) == $_ } 0, 1;

for my $gtid (@MODES) {
    scenario $gtid ? 'GTID' : 'file/position' => sub {
        my ($mha, $regent) = map { [script($_, $gtid)] } 1, 0;
        is_deeply $regent->[$_], $mha->[$_], ref $mha->[$_] eq 'HASH' ? $mha->[$_]{what} : 'config and data'
            or diag explain $regent->[$_], $mha->[$_]
            for 0 .. $#$mha;
    };
}

# Plays a habit on a new cluster with each of the two. $play gets the sandbox, and a sub that starts a masterha_*
# command; it returns pairs of a name and what was seen.
sub compare ($name, $options, $play) {
    my $seen_with = sub ($is_mha) {
        my $box = Regent::Test::Mha::prepare(sandbox(Regent::Test::Mha::sandbox_options(%$options)));
        $box->directory->child('work')->mkpath;
        my $start = sub ($command, @flags) {
            my @command = ("masterha_$command", '--conf', $box->config, @flags);
            return $is_mha ? Regent::Test::Mha::command($box, @command) : $box->command(@command);
        };
        my %seen = $play->($box, $start);
        note explain \%seen if $ENV{VERBOSE};
        return \%seen;
    };
    return scenario "$name, " . ($options->{gtid} ? 'by GTID' : 'by position') => sub {
        my ($mha, $regent) = map { $seen_with->($_) } 1, 0;
        is_deeply $regent->{$_}, $mha->{$_}, $_ for sort keys %$mha;
    };
}

sub fate_of ($manager) {
    my $watches = sub { $manager->output =~ /Ping\(SELECT\) succeeded/ };
    wait_until 'the manager watches or ends', sub { $watches->() || !$manager->is_running };
    return 'exit ' . $manager->exit_code if !$watches->();
    $manager->stop;
    return 'it watches';
}

sub dead_flags ($database) {
    return qw(--master_state=dead --interactive=0 --dead_master_host=127.0.0.1),
        '--dead_master_port=' . $database->port;
}

my %STAR = (sources => { 2 => 1, 3 => 1, 4 => 1 }, writable => [1]);
my %RING = (sources => { 1 => 2, 2 => 1, 3 => 1, 4 => 1 }, writable => [1]);
my %TIER = (sections => { server4 => { multi_tier_slave => 1 } });

sub starts ($box, $start) {
    my (undef, $passive, $replica) = $box->databases;
    my %layouts = (
        'a writable replica'               => { %STAR, writable => [1, 2] },
        'a read-only intermediate primary' => { %TIER, sources => { 2 => 1, 3 => 1, 4 => 2 }, writable => [1] },
        'a writable intermediate primary'  => { %TIER, sources => { 2 => 1, 3 => 1, 4 => 2 }, writable => [1, 2] },
        'a ring with one writer'           => \%RING,
        'a ring with two writers'          => { %RING, writable => [1, 2] },
    );
    my %seen;
    for my $name (sort keys %layouts) {
        lay_out($box, $layouts{$name}->%*);
        $seen{$name} = fate_of($start->('manager'));
    }

    lay_out($box, %STAR);
    $replica->sql('STOP SLAVE');
    $seen{'a stopped replica'} = fate_of($start->('manager'));
    $replica->sql('RESET SLAVE');
    $seen{'a replica after RESET SLAVE'} = fate_of($start->('manager'));

    lay_out($box, %RING);
    $passive->crash;
    $seen{'a ring whose passive half is dead'} = fate_of($start->('manager'));
    $seen{'a failover of the passive half'}    = $start->('master_switch', dead_flags($passive))->exit_code;
    $seen{'what is left of the ring'}          = layout_of($box);
    return %seen;
}

sub switches ($box, $start) {
    my %keeps   = (server2 => { skip_reset_slave => 1 });
    my %layouts = (
        'a ring'                                  => \%RING,
        'a ring with a third tier'                => { %RING, %TIER, sources => { 1 => 2, 2 => 1, 3 => 1, 4 => 2 } },
        'a ring with skip_reset_slave'            => { %RING, sections => \%keeps },
        'a star with skip_reset_slave'            => { %STAR, sections => \%keeps },
        'a ring, switched to a server outside it' => { %RING, sources  => { 1 => 3, 2 => 1, 3 => 1, 4 => 1 } },
    );
    my @switch = (
        qw(--master_state=alive --interactive=0 --new_master_host=127.0.0.1),
        '--new_master_port=' . ($box->databases)[1]->port
    );
    my %seen;
    for my $name (sort keys %layouts) {
        for my $flags ([], ['--orig_master_is_new_slave']) {
            lay_out($box, $layouts{$name}->%*);
            my $exit = $start->('master_switch', @switch, @$flags)->exit_code;
            $seen{"$name (@$flags)"} = [$exit, layout_of($box)->@*];
        }
    }
    return %seen;
}

# The first replica has received nothing and the second half, so each lacks something that only the primary has.
sub failover_with ($box, $start, @flags) {
    my ($primary, @replicas) = $box->databases;
    for my $replica (@replicas) {
        $box->await_replicas($primary, $replica);
        $replica->sql('STOP SLAVE IO_THREAD');
        insert_rows($primary, 3);
    }
    $primary->crash;
    return (
        'the exit code' => $start->('master_switch', dead_flags($primary), @flags)->exit_code,
        'the channels'  => layout_of($box),
        'the rows'      => [map { $_->value('SELECT COUNT(*) FROM app.writes') } @replicas],
    );
}

for my $gtid (@MODES) {
    compare('habits: what a manager starts with',  { gtid => $gtid, size => 4 }, \&starts);
    compare('habits: the channels after a switch', { gtid => $gtid, size => 4 }, \&switches);
}

# With GTIDs MHA rescues nothing, and ignores --skip_change_master.
compare('habits: --skip_change_master',             {}, sub (@peer) { failover_with(@peer, '--skip_change_master') });
compare('habits: a failover with skip_reset_slave', { settings => { skip_reset_slave => 1 } }, \&failover_with);

compare(
    'habits: a quoted user with quotes inside',
    { gtid => 1, size => 2 },
    sub ($box, $start) {
        $_->local_sql(q{CREATE USER 'a"b' IDENTIFIED BY 'secret'}, q{GRANT ALL ON *.* TO 'a"b'}) for $box->databases;
        $box->write_config(user => '"a"b"');
        return ('the check' => $start->('check_repl')->exit_code);
    }
);

scenario 'Regent and MHA never both act' => sub {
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
