#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# The manager's directory: a full disk, and damaged files.

use lib 't/lib';
use HTTP::Tiny;
use Test::More;
use Regent::Test;
use Regent::Test::Etcd;
use Regent::Test::Util qw(free_port program run_or_die spawn);

my @mounts;
END { local $? = $?; system 'umount', '--lazy', $_ for @mounts }

sub kept ($box, $name) {
    return map { $_->slurp } $box->state_dir->children(qr/\A$name\.json\.damaged-/);
}

subtest 'a disk that is full, and stays so' => sub {
    needs('root, to mount a small disk', $> == 0);
    my $box  = sandbox();
    my $disk = $box->directory->child('work');
    $disk->mkpath;
    run_or_die(qw(mount -t tmpfs -o size=16m tmpfs), $disk);
    push @mounts, $disk;
    my ($primary, @replicas) = $box->databases;
    $box->write_config($box->hook('alert_script'));
    my $monitor = $box->monitor;

    my $fill =
        'open my $file, ">>", shift or die; syswrite $file, "x" x 4096 or select undef, undef, undef, 0.02 while 1';
    my $filler = spawn([$^X, '-e', $fill, "$disk/filler"]);
    my $status = wait_until 'status is red', sub { my $run = $box->regent('status'); $run->exit_code && $run };
    like $status->stdout, qr/Blocked: .*No space left.*Make room/, 'status says why';
    ok wait_until(
        'the alert',
        sub {
            grep { "@$_" =~ /event=store/ } $box->hook_calls;
        }
        ),
        'and so does an alert';
    is scalar(grep { $box->regent($_)->exit_code } qw(pause resume) x 5), 0,
        'the state is written more often than there are spares';

    $_->sql('STOP SLAVE IO_THREAD') for @replicas;
    insert_rows($primary, 200)->crash;
    my $record = $box->await_operation('failover');
    is $record->{verdict}{name}, 'lossless', 'the failover rescues the tail';
    is_intact($box, primaries => [$replicas[0]], replicas => [$replicas[1]], rows => 200);

    kill KILL => $filler;
    waitpid $filler, 0;
    unlink "$disk/filler";
    unlike $box->regent('status')->stdout, qr/No space/, 'room is noticed';
    $monitor->stop;
    run_or_die('umount', '--lazy', pop @mounts);
};

subtest 'damaged files beside a whole cluster are set aside' => sub {
    my $box = sandbox();
    $box->regent('pause');
    my $state = $box->state_dir->child('state.json');
    $state->edit(sub { s/"servers":\{\}/"servers":[]/ });
    my $damaged = $state->slurp;
    $box->state_dir->child('journal.json')->spew('{"kind":"fail');
    for my $verb (qw(check status)) {
        my $command = $box->regent($verb);
        is $command->exit_code, 1, "$verb is red";
        like $command->stdout, qr/state\.json is damaged: .*servers.*pause.*journal\.json is damaged/s,
            'and names both';
    }

    my $monitor = $box->monitor;
    is_deeply [map { kept($box, $_) } qw(state journal)], [$damaged, '{"kind":"fail'], 'the monitor keeps them';
    like $box->regent('status')->stdout, qr/paused.*Warning: .*journal\.json\.damaged/s,
        'and the pause, and status tells';
    $box->regent('resume');
    ($box->databases)[0]->crash;
    my $record = $box->await_operation('failover');
    ok $record->{opened}, 'the cluster is protected';

    $box->state_dir->child("history-20000101-000000.00$_->[0].json")->spew($_->[1])
        for [1, ''], [2, '{"id":"x","timeline":3}'];
    my $history = $box->regent('history', '--json');
    is_deeply [map { $_->{id} } $history->json->{operations}->@*], [$record->{id}], 'history lists the good record';
    like $history->stderr, qr/001\.json is damaged.*002\.json is damaged/s, 'and names the others';
};

subtest 'a damaged state beside a deposed primary is named, and nothing is done' => sub {
    my $box = sandbox();
    my ($primary, $winner) = $box->databases;
    $box->write_config($box->hook('alert_script'));
    $primary->crash;
    $box->regent('failover', '--yes');
    $box->state_dir->child('state.json')->spew('[]');
    my $address = '127.0.0.1:' . free_port();
    my $monitor = $box->start_regent('monitor', '--listen', $address);
    wait_until 'the alert', sub {
        grep { "@$_" =~ /state\.json is damaged.*deposed.*cannot be reached/ } $box->hook_calls;
    };
    like $box->regent('status')->stdout, qr/Monitor: +damaged.*Blocked: .*state\.json/s, 'status names the file';
    my $metrics = HTTP::Tiny->new->get("http://$address/metrics")->{content};
    like $metrics,                      qr/^regent_file_damaged.*state\.json"\} 1/m, 'the metrics too';
    like $box->regent('pause')->stderr, qr/state\.json is damaged/,                  'orders are refused';

    unlink $box->state_dir->child('state.json');
    $monitor->await_output(qr/watching \Q$winner\E/)->stop;
};

subtest 'with etcd' => sub {
    needs('etcd', program('etcd'));
    my ($etcd, $box) = (Regent::Test::Etcd->new, sandbox());
    my @flags   = (flags => ['--etcd', $etcd->urls]);
    my $monitor = $box->monitor(@flags);
    $box->regent('pause');
    $monitor->stop;
    $box->state_dir->child('state.json')->spew('');
    require MIME::Base64;
    $etcd->call('kv/put', key => MIME::Base64::encode_base64("/regent/app/documents/$_", ''), value => 'ew==')
        for qw(history-20000101-000000.000 journal);
    $monitor = $box->monitor(@flags);
    ok $box->memory->{paused}, 'a damaged state is restored from it';
    is_deeply [kept($box, 'journal')], ['{'], 'its damaged journal is set aside';
    like $box->regent('history')->stderr, qr/000\.json is damaged/, 'and its damaged record is named';
};

done_testing;
