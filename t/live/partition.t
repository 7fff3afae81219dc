#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use Regent::Test::Lab;
use Test::More;
use Regent::Test;

needs('root, iproute2 and nftables', $ENV{REGENT_IN_LAB});

sub lab (%options) {
    my $box = sandbox(
        gtid => 1,
        %options,
        lab      => Regent::Test::Lab->new,
        settings => { failure_timeout => 2, lock_timeout => 4, ($options{settings} // {})->%* }
    );
    return ($box, $box->lab, $box->databases);
}

sub isolate ($box, $database) {
    return $box->lab->cut($database->host, 'both', $box->lab->manager,
        map { $_->host } grep { $_ ne $database } $box->databases);
}

sub others ($box, @but) {
    my %is_out = map { $_ => 1 } @but;
    return [grep { !$is_out{$_} } $box->databases];
}

subtest 'cut off from all but its clients, with strict semi-sync' => sub {
    my ($box, $lab, $primary) = lab(semisync => 1, settings => { require_fence => 1 });
    like $box->regent('check')->stdout, qr/Partition: .*never two writers/, 'check promises it';
    my $monitor = $box->monitor;
    my $writer  = $box->writers_everywhere;
    $writer->await_acks(10);
    isolate($box, $primary);
    my $record = $box->await_operation('failover');
    is_deeply [$record->{fences}[0]{name}, $record->{verdict}{name}], [qw(ackers_frozen lossless)],
        'fenced by its ackers, and lossless';
    $lab->heal($primary->host);
    $monitor->await_output(qr/was demoted/);
    is_intact(
        $box,
        writer    => $writer,
        primaries => [$primary, $box->database($record->{winner})],
        replicas  => others($box, $primary, $record->{winner})
    );
};

# The acker is back, and reaches the old primary, while the manager reaches neither.
for my $case ([mariadb => 1, 'catch_up'], ['8.4' => 1, 'park'], in_full([mariadb => 0, 'park'])) {
    my ($software, $gtid, $step) = @$case;
    subtest "$software: a frozen acker restarts after $step" => sub {
        my ($box, $lab, $primary, $winner, $acker) = lab(
            software => $software,
            gtid     => $gtid,
            semisync => 1,
            sections => { server3      => { no_master => 1 } },
            settings => { lock_timeout => 60 }
        );
        my $monitor = $box->monitor(fault => "STOP,$step");
        my $writer  = $box->writers_everywhere;
        $writer->await_acks(10);
        isolate($box, $primary);
        wait_until 'the manager is held', sub { $monitor->is_frozen };
        $lab->heal($primary->host);
        $lab->cut($lab->manager, 'both', $primary->host);
        $acker->crash;
        $acker->start;
        $step eq 'park'
            ? wait_until 'its login fails', sub { $acker->replication->{Last_IO_Errno} }
            : $writer->await_acks(3, $primary);
        is !!$acker->follows($primary), $step ne 'park', 'it can acknowledge again only if it was not parked';
        $monitor->signal('CONT');

        like $box->await_operation('failover')->{error}, qr/\Q$acker\E is missing or has restarted/,
            'the failover is refused';
        $lab->heal($lab->manager);
        is_intact($box, writer => $writer, primaries => [$primary], replicas => [$winner, $acker]);
    };
}

for my $software ('mariadb', in_full('8.4')) {
    subtest "$software: cut off, with self_fence=1 and a vip" => sub {
        my ($box, $lab, $primary) = lab(
            software => $software,
            settings => { self_fence => 1, vip => '192.0.2.200/24', vip_interface => 'eth0' }
        );
        my $monitor = $box->monitor->await_output(qr/the guard is armed/);
        my $writer  = $box->writers_everywhere;
        $writer->await_acks(10);
        isolate($box, $primary);
        my $record = $box->await_operation('failover');
        my $winner = $box->database($record->{winner});
        is $record->{fences}[0]{name}, 'lease_expired', 'the lease is the fence';
        like $record->{verdict}{name}, qr/\A(?:unknown|lost)\z/, 'which proves nothing';
        $writer->await_acks(10, $winner);
        is_deeply [$writer->stop->writers], ["$primary", "$winner"],
            'the old primary stopped before the new one started';
        is_deeply [
            map {
                scalar grep { $_ eq '192.0.2.200/24' }
                    $lab->addresses($_->host)
            } $primary,
            $winner
            ],
            [0, 1], 'and gave up the address';
    };
}

subtest 'cut off, with neither' => sub {
    my ($box, $lab, $primary) = lab(settings => { require_fence => 1 });
    my $monitor = $box->monitor;
    isolate($box, $primary);
    $monitor->await_output(qr/no failover .*require_fence/)->stop;
    $lab->heal($primary->host);

    $box->write_config(require_fence => 0);
    like $box->regent('check')->stdout, qr/Partition: .*goes on taking writes beside the new one/, 'check warns';
    $monitor = $box->monitor;
    isolate($box, $primary);
    is $box->await_operation('failover')->{exit}, 10, 'the failover needs attention';
    $monitor->await_output(qr/Fence: +unfenced/);
};

subtest q{the manager's death, freeze or isolation costs a healthy cluster nothing} => sub {
    my ($box, $lab, $primary, @replicas) = lab(settings => { self_fence => 1 });
    my $monitor = $box->monitor->await_output(qr/the guard is armed/);
    my $client  = $primary->session('app', 'app');
    my $id      = 0;
    my $outlast = sub ($what) {
        ok eval { $client->do('DO SLEEP(6)'); $client->do('INSERT INTO app.writes VALUES (' . --$id . ', NULL)') },
            "three leases after $what, one session still writes";
    };
    $lab->cut($lab->manager, 'both');
    $outlast->('the manager was cut off');
    $lab->heal($lab->manager);
    wait_until 'the monitor is back', sub { $box->regent('status')->exit_code == 0 };
    $monitor->signal('STOP');
    $outlast->('it was frozen');
    $monitor->slay;
    $outlast->('it was killed');
    is scalar($box->history), 0, 'there was no operation';

    $lab->cut($primary->host, 'both', map { $_->host } @replicas);
    ok wait_until('the guard closes it', sub { !$primary->is_writable }),
        'without its replicas too, the primary closes';
    $lab->heal($primary->host);
    $box->await_replicas($primary, @replicas);
    ok !$primary->is_writable, 'the guard cannot know what happened meanwhile, and does not reopen it';
    $monitor = $box->start_regent('monitor');
    is $box->await_operation('reopen')->{outcome}, 'done', 'a manager does';
    is_intact($box, primaries => [$primary], replicas => \@replicas, rows => 3);
};

subtest 'the abandoned half never gets the address or a hook call' => sub {
    my ($box, $lab, $primary, $stray, @rest) =
        lab(size => 4, settings => { vip => '192.0.2.201/24', vip_interface => 'eth0', failover_cooldown => 0 });
    my $monitor = $box->write_config($box->hook('master_ip_failover_script'))->monitor;
    $lab->cut($_->host, 'both', $lab->manager, map { $_->host } @rest) for $primary, $stray;
    my $winner = $box->database($box->await_operation('failover')->{winner});
    $monitor->stop;
    insert_rows($primary, 1);
    wait_until 'the halves have diverged', sub { $stray->has_reached($primary) };

    my $calls = $box->hook_calls;
    $lab->heal($_->host) for $primary, $stray;
    $monitor = $box->monitor->await_output(qr/stays fenced/);
    $primary->crash;
    $monitor->await_output(qr/\Q$primary\E cannot be reached/);
    $winner->value('SELECT SLEEP(3)');
    is scalar($box->history('failover')), 1, 'there is no second failover';
    my @later = map { "@$_" } ($box->hook_calls)[$calls .. $box->hook_calls - 1];
    ok scalar @later, 'the new monitor has called a hook';
    is_deeply [grep { !/--command=status .*_host=\Q${\ $winner->ip}\E / } @later], [], 'hooks name only the primary';
    is_deeply [
        grep {
            grep { /\.201\// }
                $lab->addresses($_->host)
        } $box->databases
        ],
        [$winner], 'only it has the address';
    ok !$stray->is_writable && !$stray->follows($winner), 'the diverged replica is neither opened nor attached';
};

for my $vip ('192.0.2.202/24', in_full('2001:db8::202/64')) {
    subtest "clients follow the vip $vip through a switch and a power cut" => sub {
        my ($box, $lab, $first, $second) = lab(
            semisync => 1,
            options  => { bind_address => '*' },
            port     => 3306,
            settings => { vip => $vip, vip_interface => 'eth0' }
        );
        my $monitor = $box->monitor;
        my $address = $vip =~ s{(.*)/.*}{index($1, ':') < 0 ? "$1:3306" : "[$1]:3306"}er;
        my $writer  = Regent::Test::Writer->start($box->directory, [[$address]], timeout => 1);
        $writer->await_acks(10);
        is $box->regent('switch', '--yes')->exit_code, 0, 'switched';
        $writer->await_acks(10);
        $lab->cut_power($second);
        my $winner = $box->database($box->await_operation('failover')->{winner});
        $writer->await_acks(10);
        is scalar($writer->stop->missing_on($winner)), 0, 'every acknowledged write is on the third primary';
        is_deeply [
            grep {
                $_ ne $second && grep { $_ eq $vip }
                    $lab->addresses($_->host)
            } $box->databases
            ],
            [$winner], 'which has the address';
    };
}

subtest 'a witness that cannot resolve the primary is no witness' => sub {
    my ($box, $lab, $primary, $replica) = lab(size => 2);
    $replica->sql('STOP SLAVE', q{CHANGE MASTER TO MASTER_HOST = 'primary.invalid'}, 'START SLAVE');
    $box->sections->{server1} = { repl_host => 'primary.invalid' };
    like $box->write_config->regent('check')->stdout,
        qr/error +\Q$replica\E: its host cannot test the primary.*cannot resolve/, 'check finds it first';
    my $monitor = $box->monitor;
    $lab->cut($primary->host, 'both', $lab->manager);
    $monitor->await_output(qr/unknown: .*no second observer/);
    $replica->value('SELECT SLEEP(4)');
    ok $primary->is_writable && !$replica->is_writable, 'there is no failover';
};

subtest 'a full disk' => sub {
    my ($box, $lab, $primary, @replicas) = lab();
    my $disk = $primary->directory->child('small');
    $disk->mkpath;
    Regent::Test::Util::run_or_die(qw(mount -t tmpfs -o size=2m none), $disk);
    $primary->shut_down;
    $_->move($disk->child($_->basename)) for $primary->datadir->children(qr/\Abin\./);
    $disk->child('bin.index')->edit(sub { s{^\./}{$disk/}mg });
    $primary->start(log_bin => "$disk/bin")->local_sql('GRANT ALL ON infra.* TO regent', 'SET GLOBAL read_only = 0');
    $box->await_replicas($primary, @replicas);

    my $monitor = $box->monitor;
    my $writer  = $box->writers_everywhere(pause => 0);
    $writer->await_acks(10);
    cmp_ok syswrite($disk->child('filler')->openw_raw, 'x' x 3_000_000), '<', 3_000_000, 'the disk is full';
    $monitor->await_output(qr/stalled: it answers but cannot commit/);
    is scalar($box->history), 0, 'it is diagnosed as stalled, and left alone';

    $box->write_config(ping_type => 'INSERT');
    $monitor->signal('HUP');
    my $winner = $box->database($box->await_operation('failover')->{winner});
    is_intact($box, writer => $writer, primaries => [$primary, $winner], replicas => others($box, $primary, $winner));
    Regent::Test::Util::run_or_die(qw(umount --lazy), $disk);
};

done_testing;
