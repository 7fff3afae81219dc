package Regent::Config::Validation;

use v5.26;
use warnings;
use experimental 'signatures';

# Settings that are each well formed, and do not go together.

use Exporter 'import';
use List::Util 'uniq';
use Regent::Config::Parameters 'is_plain_name';
use Regent::Util::Error 'fail';

our @EXPORT_OK = 'validate';

# TCP takes 0.2 s to repeat one lost packet.
use constant SHORTEST_HOST_TIMEOUT => 0.4;

# Only the first server's value of these is used.
my $OF_THE_CLUSTER = join '|', qw(
    alert_script auto_\w+ consul_\w+ etcd_\w+ failover_\w+ haproxy_\w+ history_keep host_timeout log_level manager_\w+ max_lag
    max_loss proxysql_\w+ publish_\w+ remind_after require_fence self_fence semisync\w* webhook_url
);

sub validate ($config) {
    my @servers = $config->servers->@*;
    fail(usage => $config->file
            . ': a cluster needs two servers or more. Add sections such as [server1] with hostname=HOST.')
        if @servers < 2;
    my %at;
    for my $server (@servers) {
        my $twin = $at{"$server->{ip} $server->{port}"} //= $server;
        fail(usage =>
                "$server->{where}: [$server->{section}] has the address and port of [$twin->{section}]. Correct or remove one."
        ) if $twin != $server;
        fail(usage => "$server->{places}{vip}: vip needs vip_interface, such as vip_interface=eth0")
            if $server->{vip} && !$server->{vip_interface};
    }
    fail(usage =>
            "$servers[0]{places}{self_fence}: self_fence needs three servers or more: in a pair, losing the replica would close the primary"
    ) if $config->get('self_fence') && (grep { !$_->{ignore_fail} } @servers) < 3;
    my $acks = $config->get('semisync') // 0;
    fail(usage =>
            "$servers[0]{places}{semisync}: semisync=$acks needs as many replicas, and there would be $#servers. Lower it"
    ) if $acks > $#servers;
    _warn_of_strays($config, $_) for @servers[1 .. $#servers];
    _validate_host_timeout($servers[0]) if $config->get('host_timeout');
    _validate_proxysql($servers[0])     if $config->get('publish_proxysql');
    _validate_haproxy($config)          if $config->get('publish_haproxy');
    return;
}

# A line that is appended to the file lands in the last server's section.
sub _warn_of_strays ($config, $server) {
    my @names  = grep { /\A(?:$OF_THE_CLUSTER)\z/ } sort keys $server->{places}->%*;
    my @strays = grep { ($server->{$_} // '') ne ($config->get($_) // '') } @names;
    my @texts =
        map { "$server->{places}{$_}: $_ has no effect on [$server->{section}]; set it in [server default] alone" }
        @strays;
    return $config->warnings([uniq $config->warnings->@*, @texts]);
}

sub _validate_host_timeout ($settings) {
    my ($place, $seconds) = ($settings->{places}{host_timeout}, $settings->{host_timeout});
    fail(usage => "$place: with so short a host_timeout, one lost packet would cause a failover. Use 0.5 or more")
        if $seconds < SHORTEST_HOST_TIMEOUT;
    fail(usage =>
            "$place: host_timeout is longer than failure_timeout, which would then decide. Lower it, or raise that")
        if $seconds > $settings->{failure_timeout};
    return;
}

sub _validate_proxysql ($settings) {
    my $place = $settings->{places}{publish_proxysql};
    fail(usage => "$place: publish_proxysql needs $_. Set it")
        for grep { !defined $settings->{$_} } qw(proxysql_user proxysql_writer_hostgroup);
    fail(usage => "$place: the writer and the reader hostgroup are the same. Leave proxysql_reader_hostgroup out")
        if $settings->{proxysql_writer_hostgroup} == ($settings->{proxysql_reader_hostgroup} // -1);
    return;
}

sub _validate_haproxy ($config) {
    fail(usage => $config->file . ': its name is none that HAProxy could give a backend. Set haproxy_backend')
        if !$config->get('haproxy_backend') && !is_plain_name($config->name);
    fail(usage => "$_->{where}: HAProxy's servers are named as the sections, and cannot have this name. Rename it")
        for grep { !is_plain_name($_->{section}) } $config->servers->@*;
    return;
}

1;
