package Regent::Observe::Rehearsal;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Tries what a failover will need and reading cannot show: the way to a feed, and the replicas' logins to a candidate.
# It changes nothing on a server. The results go into the row's `rehearsed`, which later snapshots carry too:
#
#   feed     why the server could not be fed; '' if it could
#   logins   for each candidate, why this replica could not log in there; '' if it could; undef if that is not known

use Exporter 'import';
use Regent::Config;
use Regent::Server::Connection;
use Regent::Server::Privileges 'lets_replicate';
use Regent::Util::Async qw(value_within);

our @EXPORT_OK = qw(rehearse_feed rehearse_login try_login);

use constant { SECONDS => 3, TLS_ERROR => 2026, OFFLINE => 3032 };

# These say something of the client that made the trial, or are put right at a promotion (offline_mode).
my %IS_INCONCLUSIVE = map { $_ => 1 } 0, 1156, 1251, 2013, 2059, 2061, OFFLINE;

async sub rehearse_feed ($cluster, $row) {
    my ($server, $node) = ($cluster->server($row->{id}), $cluster->node($row->{id}));
    return delete $row->{rehearsed}{feed} if !$node->is_ready;
    my $trial = $server->client_port->then(sub ($port) {
        $node->call(
            try_feed    => $row->%{qw(pid_file datadir)},
            client_port => $port,
            ip          => $server->config->{ip},
            addresses   => [$node->feed_addresses]
        );
    });
    return $row->{rehearsed}{feed} = ((await value_within(SECONDS, $trial)) // {})->{problem};
}

# With each account that the replica would try; see Regent::Operation::Part::Replica.
async sub rehearse_login ($cluster, $row, $source) {
    my ($channel, $config) = ($row->{channel}, $cluster->server($source->{id})->config);
    my $stored = await value_within(SECONDS,
        $cluster->server($row->{id})->stored_password($channel, $cluster->node($row->{id})));
    my @accounts = grep { defined $_->{password} } { user => $channel->{user}, password => $stored },
        { user => $config->{repl_user} // $channel->{user}, password => $config->{repl_password} };

    my @problems;
    for my $account (@accounts) {
        my $problem = await try_login($cluster, $row, $source, $account);
        return $row->{rehearsed}{logins}{ $source->{id} } = $problem if !$problem;
        push @problems, $problem;
    }
    return $row->{rehearsed}{logins}{ $source->{id} } = defined $stored ? $problems[0] : undef;
}

# From the replica's host. Without a helper or a client there, the manager's own login can prove a password right.
async sub try_login ($cluster, $row, $source, $account) {
    my $reply = (await _from_host($cluster, $row, $source, $account))
        // await _from_manager($cluster, $source, $account);
    my $who = "the replication account $account->{user}";
    return lets_replicate($reply->{grants}->@*) ? '' : "$who lacks REPLICATION SLAVE there" if $reply->{grants};
    return "$who is locked there, or lacks REPLICATION SLAVE"
        if $reply->{code} == OFFLINE
        && !await $cluster->server($source->{id})->may_replicate($account->{user})->else_done(1);
    my $is_clients_own = $reply->{code} == TLS_ERROR && $reply->{text} !~ /verif|valida/i;
    return $IS_INCONCLUSIVE{ $reply->{code} }
        || $is_clients_own ? undef : "$who cannot log in there: $reply->{text} ($reply->{code})";
}

sub _from_host ($cluster, $row, $source, $account) {
    my $node = $cluster->node($row->{id});
    return Future->done(undef) if !$node->is_ready;
    return value_within(
        SECONDS,
        $node->call(
            try_login => %$account,
            Regent::Config::replication_address($cluster->server($source->{id})->config, $row->{channel}{host}),
            options     => $row->{channel}{options},
            flavor      => $row->{flavor},
            directories => [$node->config->{client_bindir}, ($row->{basedir} // '') . '/bin']
        )
    );
}

# An account that is bound to the replicas' hosts refuses the manager whatever the password.
async sub _from_manager ($cluster, $source, $account) {
    my $login  = Regent::Server::Connection->establish({ $cluster->server($source->{id})->config->%*, %$account });
    my $grants = await value_within(
        SECONDS,
        $login->then(sub ($connection) {
            $connection->query('SHOW GRANTS');
        })
    );
    return $grants ? { grants => [map { values %$_ } @$grants] } : { code => 0 };
}

1;
