#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# Power cuts that lose the page cache.

use lib 't/lib';
use Regent::Test::Lab;
use Test::More;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Disk;
use Regent::Test::Outage qw(black_out cut_primary powered_cluster);
use Regent::Test::Util   qw(program run_or_die);
use List::Util 'max';

needs('root, iproute2, nftables and loop devices', $ENV{REGENT_IN_LAB} && Regent::Test::Disk::is_possible);

sub loop_devices_in ($directory) {
    return scalar grep { /\Q$directory/ } split /\n/, run_or_die(program('losetup'), '--list');
}

subtest 'a cut loses what was not synced, and the host boots anew' => sub {
    my $lab = Regent::Test::Lab->new;
    my $box = sandbox(lab => $lab, disks => 1, size => 2);
    my ($server, $bystander) = $box->databases;
    my %boot_id = map { $_ => $_->host->boot_id } $box->databases;
    insert_rows($server, 5)->sql('SET GLOBAL sync_binlog = 0');
    my $synced = $server->binlog_position;
    insert_rows($server, 5);
    my $binlog = $server->datadir->child($synced->{file});
    cmp_ok -s $binlog, '>', $synced->{pos}, 'the binlog has grown since it was synced';

    $lab->cut_power($server);
    $lab->boot_host($server);
    is -s $binlog,                $synced->{pos},       'after the cut it ends where it was synced';
    isnt $server->host->boot_id,  $boot_id{$server},    'the host has another boot id';
    is $bystander->host->boot_id, $boot_id{$bystander}, 'and no other host has';
    $server->start;
    cmp_ok $server->value('SELECT COUNT(*) FROM app.writes'), '>=', 5, 'the server recovers what was synced';

    my $directory = $box->directory;
    is loop_devices_in($directory), 2, 'each server has one loop device';
    $box->stop;
    ok wait_until('they are free', sub { !loop_devices_in($directory) }), 'and none outlives the sandbox';
};

for my $software ('mariadb', in_full('8.4')) {
    subtest "$software: under strict semi-sync, a cut of the primary loses no acknowledged write" => sub {
        my $lab = Regent::Test::Lab->new;
        my $box = sandbox(
            software => $software,
            lab      => $lab,
            disks    => 1,
            gtid     => 1,
            semisync => 1,
            options  => { sync_binlog     => 0, innodb_flush_log_at_trx_commit => 2 },
            settings => { failure_timeout => 2 }
        );
        my ($primary) = $box->databases;
        my $monitor   = $box->monitor;
        my $writer    = $box->writers_everywhere;
        $writer->await_acks(50);
        $lab->cut_power($primary);
        my $record = $box->await_operation('failover');
        my $winner = $box->database($record->{winner});
        is $record->{verdict}{name}, 'lossless', 'lossless';
        is_intact(
            $box,
            writer    => $writer,
            primaries => [$primary, $winner],
            replicas  => [$box->others($primary, $winner)]
        );

        $lab->restore_power($primary);
        $monitor->await_output(qr/\Q$primary\E stays fenced/);
        ok !$primary->is_writable && !$primary->replication, 'the old primary, which was not durable, is kept out';
    };

    scenario "$software: after an outage, the cluster heals by itself" => sub {
        my ($box, $monitor) = powered_cluster(software => $software);
        cut_primary($box) if $software eq 'mariadb';
        srand 1;
        black_out($box, $monitor);
    };

    scenario "$software: a blackout after which one replica never boots" => sub {
        my ($box, $monitor) = powered_cluster(software => $software);
        my ($primary, $survivor, $gone) = $box->databases;
        await_uptime($primary);
        my $writer = $box->writer;
        $writer->await_acks(50);
        $monitor->slay;
        $box->lab->cut_power($box->databases);
        $box->lab->restore_power($_) for $survivor, $primary;
        $box->start_regent('monitor')->await_output(qr/stays read-only|no failover/);
        my $opened = obey($box, $box->regent('status')->stdout =~ s/.*?^Blocked://msr);
        like $opened->output, qr/\Q$gone\E cannot be reached.*two writers/, 'it tells the risk';
        is_intact($box, writer => $writer, primaries => [$primary], replicas => [$survivor]);
    };
}

scenario 'host_timeout: a stalled server is given its time, and a lost host is not' => sub {
    my $box = lab_cluster(gtid => 1, semisync => 1, settings => { host_timeout => 0.5, failure_timeout => 20 });
    my ($primary, @replicas) = $box->databases;
    my $monitor = $box->monitor;
    my $writer  = $box->writers_everywhere(pause => 0.01);
    $primary->freeze;
    ok holds_for(1.5, sub { $monitor->output !~ /silent/ }), 'its kernel vouches for a frozen server';
    $primary->thaw;
    my $longest = sub {
        max(map { $_->{server} } values $box->memory->{silences}->%*);
    };
    wait_until 'the silence is on record', sub { $longest->() > 1 };
    like $box->regent('check')->stdout, qr/the primary was silent for at most \d/, 'check tells of it';

    await_rounds($primary, 2);
    $box->lab->cut_power($primary);
    like is_replaced($box, $primary, \@replicas, writer => $writer)->{diagnosis}{reason}, qr/nothing from its host/,
        'a power cut is not waited out';
};

done_testing;
