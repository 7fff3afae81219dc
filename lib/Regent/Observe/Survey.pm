package Regent::Observe::Survey;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# A snapshot in which each ability that a failover may need has been tried on each host. It only reads.
# row->{abilities} maps an ability to why it is missing.

use Exporter 'import';
use Regent::Config;
use Regent::Decide::Switch 'blockers';
use Regent::Decide::Topology qw(find_primary followers is_up);
use Regent::Observe::Account 'replication_password';
use Regent::Observe::Copying 'examine_copying';
use Regent::Observe::Rehearsal qw(rehearse_feed rehearse_login try_login);
use Regent::Route::Vip;
use Regent::Util::Async qw(failure_of settle_all within);
use Regent::Util::Error qw(error_kind error_text);

our @EXPORT_OK = qw(survey identify_process);

async sub survey ($cluster) {
    await $cluster->start_nodes;
    my $snapshot = await $cluster->snapshot(patience => 10);
    my ($primary) = find_primary($snapshot);
    await Future->needs_all(
        map  { _examine($cluster, $snapshot, $_, $primary) }
        grep { is_up($_) } $snapshot->{servers}->@*
    );
    if ($primary && is_up($primary) && !$primary->{is_blocked}) {
        $snapshot->{blockers}         = [blockers(await($cluster->server($primary->{id})->activity), 1)];
        $snapshot->{nontransactional} = await $cluster->server($primary->{id})->nontransactional_tables->else_done([]);
        $snapshot->{binlog_servers} =
            [await Future->needs_all(map { _try_binlog_server($_, $primary) } $cluster->binlog_nodes->@*)];
        $snapshot->{lacks_password} = await failure_of(replication_password($cluster, $snapshot, $primary->{id}));
    }
    await _rehearse($cluster, $snapshot, $primary) if $primary;
    $snapshot->{missing_hooks} = [_missing_hooks($cluster->config)];
    return $snapshot;
}

sub _rehearse ($cluster, $snapshot, $primary) {
    my @replicas   = followers($snapshot, $primary->{id});
    my @candidates = grep { $_->{log_bin} && !$_->{no_master} } @replicas;
    return Future->needs_all(map { _rehearse_replica($cluster, $_, \@candidates) } @replicas)->then(sub (@) {
        return Future->done if !@replicas;
        Future->needs_all(map { _try_configured_account($cluster, $replicas[$_ == $replicas[0] ? -1 : 0], $_) }
                @candidates);
    });
}

# One after another, since a helper does one thing at a time.
async sub _rehearse_replica ($cluster, $row, $candidates) {
    await rehearse_feed($cluster, $row);
    my @others = grep { $_ != $row } @$candidates;
    for my $candidate (@others) { await rehearse_login($cluster, $row, $candidate) }
    return;
}

async sub _try_configured_account ($cluster, $replica, $candidate) {
    my $config = $cluster->server($candidate->{id})->config;
    my %account =
        (user => $config->{repl_user} // $replica->{channel}{user}, password => $config->{repl_password} // return);
    my $problem = await try_login($cluster, $replica, $candidate, \%account);

    # In a pair the trial comes from the candidate's own host, for which the account may not be meant.
    return $candidate->{refuses_config} = $replica == $candidate ? undef : $problem;
}

async sub _try_binlog_server ($node, $primary) {
    my @where =
        (directories => [Regent::Config::binlog_directories($node->config)], server_id => $primary->{server_id});
    my $error = await failure_of($node->call(try_binlog => @where, from => { $primary->{binlog}->%*, pos => 4 }));
    return { section => $node->config->{section}, problem => $error && error_text($error) };
}

# What was known of an earlier process, or through another SSH address, must not outlive a failure to find this one.
async sub identify_process ($cluster, $row) {
    my $port = await $cluster->server($row->{id})->client_port;
    my $process =
        eval { await $cluster->node($row->{id})->call(identify => $row->%{qw(pid_file datadir)}, client_port => $port) };
    my $error = $@;
    $process->{server_started_at} = $row->{started_at} if $process;
    $cluster->memory->set_process($row->{id}, $process) if $process || error_kind($error) eq 'unreadable';
    return $process // die $error;
}

async sub _examine ($cluster, $snapshot, $row, $primary) {
    my ($server, $node) = ($cluster->server($row->{id}), $cluster->node($row->{id}));
    $row->{local}               = $server->is_local;
    $row->{privileged_accounts} = await $server->privileged_accounts->else_done([]);
    $row->{boots_read_only}     = await $server->has_persisted_read_only->else_done(0);
    my $user = $server->config->{repl_user} // ($row->{channel} // {})->{user};
    $row->{lacks_account} = $user
        if $user && $row->{log_bin} && !$row->{no_master} && !await $server->may_replicate($user)->else_done(1);
    await examine_copying($cluster, $row)->else_done;
    return $row->{abilities} = { ssh => $node->failure } if !$node->is_ready;

    my %trial  = _trials($cluster, $row, $node, $server->config);
    my @names  = sort keys %trial;
    my @errors = await settle_all(map { within(15, $trial{$_}, 'no answer') } @names);
    return $row->{abilities} = { map { $errors[$_] ? ($names[$_] => error_text($errors[$_])) : () } 0 .. $#names };
}

sub _trials ($cluster, $row, $node, $config) {
    my $channel = $row->{channel};
    my @directories =
        ($config->{master_binlog_dir} ? Regent::Config::binlog_directories($config) : (), $row->{binlog_dir});
    my $process = identify_process($cluster, $row);
    my $insist  = sub ($is_fine, $why) { $is_fine ? Future->done : Future->fail("$why\n") };
    return (
        process => $process,
        kill    => $process->then(
            sub ($found) { $insist->($found->{can_kill}, 'the SSH user may not signal it') },
            sub (@) { Future->done }
        ),
        boot => $process->then(sub ($found) {
            $node->call(boots_read_only => process => $found);
        })->on_done(sub ($result) {
            $row->{boots_read_only} ||= $result->{read_only};
        })->else_done,
        $row->{binlog}
        ? (
            binlog => $node->call(
                try_binlog => directories => \@directories,
                from       => $row->{binlog},
                server_id  => $row->{server_id}
            )
            )
        : (),
        $channel && $channel->{relay} ? (
            relay   => $node->call(try_relay_logs => directory => $row->{relay_dir}, applier => $channel->{relay}),
            witness => $node->call(probe => $channel->%{qw(host port)}, seconds => 2)->then(sub ($result) {
                $insist->($result->{answer} ne 'untested', $result->{detail});
            }),
            )
        : (),
        $config->{vip}
        ? (
            vip => $node->call(vip_inspect => Regent::Route::Vip::address_of($config))->then(sub ($result) {
                $row->{rehearsed}{has_vip} = $result->{present};
                $insist->($result->{can_change}, 'the helper does not run as root');
            })
            )
        : (),
        $config->{self_fence}
        ? (client => $node->call(find_client => directories => [$config->{client_bindir}, "$row->{basedir}/bin"]))
        : (),
    );
}

# Only a command that starts with a plain path can be checked without running it.
sub _missing_hooks ($config) {
    my %missing;
    for my $server ($config->servers->@*) {
        for my $name (grep { /_script\z/ && $server->{$_} } keys %$server) {
            my ($program) = $server->{$name} =~ m{\A([\w.-]*/[\w./-]+)(?:\s|\z)} or next;
            $missing{"$name $program"} = { name => $name, program => $program } if !-f $program || !-x _;
        }
    }
    return @missing{ sort keys %missing };
}

1;
