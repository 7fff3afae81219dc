package Regent::Config::Parameters;

use v5.26;
use warnings;
use experimental 'signatures';

# Every config parameter: its type, its default, and how a typed value is read.

use Exporter 'import';
use List::Util qw(all pairmap uniq);

our @EXPORT_OK = qw(parameter parameter_names defaults is_plain_name read_value seconds_in);

my %UNIT = (ms => 0.001, s => 1, m => 60, min => 60, h => 3600, d => 86_400);
my %FLAG = (map({ $_ => 1 } qw(1 on yes true)), map { $_ => 0 } qw(0 off no false));

sub seconds_in ($text) {
    my ($number, $unit) = $text =~ /\A(\d+(?:\.\d+)?|\.\d+)\s*([a-z]*)\z/ai or return;
    return $number * ($UNIT{ lc($unit || 's') } // return);
}

sub _one_of (@words) {
    my %word = map { lc() => $_ } @words;
    return ['one of ' . join(', ', @words), sub ($text) { $word{ lc $text } }];
}

# What can stand on HAProxy's socket without meaning anything there.
sub is_plain_name ($text) { return $text =~ /\A[\w.:-]+\z/a }

my $ADDRESS = qr/(?:\w[\w.-]*|\[[\da-f:.]+\]):[1-9]\d{0,4}/ai;

sub _list_of ($item) {
    return sub ($text) {
        my @items = split /\s*,\s*/, $text;
        return @items && (all { /\A(?:$item)\z/ } @items) ? join ',', uniq @items : undef;
    };
}

# What a value must be, and a reader that gives undef for anything else.
my %TYPE = (
    flag => ['0 or 1', sub ($text) { $FLAG{ lc $text } }],
    port => [
        'a port from 1 to 65535',
        sub ($text) { $text =~ /\A\d+\z/a && $text > 0 && $text < 65_536 ? 0 + $text : undef }
    ],
    period  => ['a time above 0, such as 0.5, 3s or 2m', sub ($text) { seconds_in($text) || undef }],
    seconds => ['a time such as 0, 10s or 1h',           sub ($text) { scalar seconds_in($text) }],
    limit   => ['a time such as 10s, or off', sub ($text) { lc $text eq 'off' ? 'off' : scalar seconds_in($text) }],
    host    => [
        'a host name or address, without a port',
        sub ($text) { $text =~ /\A\[?(\w[\w.-]*|[\da-f.]*:[\da-f.]*:[\da-f:.]*)\]?\z/ai ? $1 : undef }
    ],
    vip => [
        'an address such as 192.0.2.10/24',
        sub ($text) { $text =~ m{\A(?:\d+(?:\.\d+){3}|[\da-f]*:[\da-f:]+)(?:/\d{1,3})?\z}ai ? $text : undef }
    ],
    urls => [
        'http:// or https:// URLs, separated by commas',
        sub ($text) { $text =~ m{\Ahttps?://[^\s,@]+(?:\s*,\s*https?://[^\s,@]+)*\z} ? $text : undef }
    ],
    count     => ['a number above 0, or all', sub ($text) { $text =~ /\A(?:[1-9]\d{0,8}|all)\z/ai ? lc $text : undef }],
    hostgroup => ['a number such as 10',      sub ($text) { $text =~ /\A\d{1,9}\z/a ? 0 + $text              : undef }],
    name      => ['a name of letters, digits and - _ . :', sub ($text) { is_plain_name($text) ? $text : undef }],
    addresses => ['HOST:PORT, or several separated by commas',          _list_of($ADDRESS)],
    sockets   => ['HOST:PORT or /PATH, or several separated by commas', _list_of(qr{$ADDRESS|/[^\s,]{1,100}})],
    acks      => [
        'a number of replicas, such as 1',
        sub ($text) { $text =~ /\A(?:\d{1,2}|off)\z/ai ? 0 + ($text =~ s/off/0/ir) : undef }
    ],
    table => ['a table name such as percona.heartbeat', sub ($text) { $text =~ /\A\w+\.\w+\z/a ? $text : undef }],
    ping  => _one_of(qw(SELECT CONNECT INSERT)),
    level => _one_of(qw(debug info notice warning warn error err critical crit alert emergency emerg)),
    map {
        $_ => ['text', sub ($text) { $text }]
    } qw(text command secret),
);

# `own` parameters belong to one server and are not inherited. `unused` ones are MHA's, accepted for the given reason.
my %PARAMETER = (
    (
        pairmap { $a => { type => $b->[0], default => $b->[1], own => 1 } } (
            hostname         => ['host'],
            ip               => ['host'],
            ssh_host         => ['host'],
            repl_host        => ['host'],
            repl_port        => ['port'],
            node_label       => ['text'],
            candidate_master => [flag => 0],
            no_master        => [flag => 0],
            ignore_fail      => [flag => 0],
        )
    ),
    (
        pairmap { $a => { type => $b->[0], default => $b->[1] } } (
            port                      => [port => 3306],
            user                      => [text => 'root'],
            password                  => ['secret'],
            password_file             => ['text'],
            repl_user                 => ['text'],
            repl_password             => ['secret'],
            repl_password_file        => ['text'],
            ssl                       => ['flag'],
            ssl_ca                    => ['text'],
            ssl_cert                  => ['text'],
            ssl_key                   => ['text'],
            ssl_verify_server_cert    => [flag => 1],
            ssh                       => [flag => 1],
            ssh_user                  => ['text'],
            ssh_port                  => ['port'],
            ssh_options               => ['command'],
            ssh_sudo                  => [flag   => 0],
            ssh_connection_timeout    => [period => 5],
            master_binlog_dir         => ['text'],
            master_pid_file           => ['text'],
            remote_workdir            => [text => '/var/tmp'],
            client_bindir             => ['text'],
            manager_workdir           => ['text'],
            manager_log               => ['text'],
            log_level                 => [level  => 'info'],
            history_keep              => [count  => 'all'],
            ping_interval             => [period => 1],
            ping_type                 => [ping   => 'SELECT'],
            failure_timeout           => ['period'],
            host_timeout              => ['period'],
            failover_grace            => [seconds => 0],
            failover_cooldown         => [seconds => 3600],
            shutdown_timeout          => [period  => 300],
            catch_up_timeout          => [period  => 600],
            repoint_timeout           => [period  => 30],
            hook_timeout              => [period  => 30],
            lock_timeout              => [period  => 10],
            switch_timeout            => [period  => 2],
            max_loss                  => [limit   => 10],
            require_fence             => [flag    => 0],
            auto_rejoin               => [flag    => 1],
            auto_rewind               => ['flag'],
            semisync                  => ['acks'],
            semisync_degrade          => [limit  => 'off'],
            max_lag                   => [period => 30],
            remind_after              => [period => 3600],
            self_fence                => [flag   => 0],
            boot_read_only            => [flag   => 0],
            vip                       => ['vip'],
            vip_interface             => ['text'],
            publish_etcd              => ['urls'],
            publish_consul            => ['urls'],
            publish_proxysql          => ['addresses'],
            proxysql_user             => ['text'],
            proxysql_password         => ['secret'],
            proxysql_password_file    => ['text'],
            proxysql_writer_hostgroup => ['hostgroup'],
            proxysql_reader_hostgroup => ['hostgroup'],
            publish_haproxy           => ['sockets'],
            haproxy_backend           => ['name'],
            haproxy_frontend          => ['name'],
            haproxy_reader_backend    => ['name'],
            hold_timeout              => [seconds => 1],
            webhook_url               => ['secret'],
            webhook_url_file          => ['text'],
            consul_token              => ['secret'],
            consul_token_file         => ['text'],
            consul_ca                 => ['text'],
            etcd_ca                   => ['text'],
            etcd_cert                 => ['text'],
            etcd_key                  => ['text'],
            etcd_user                 => ['text'],
            etcd_password             => ['secret'],
            etcd_password_file        => ['text'],
            etcd_prefix               => [text => '/regent'],
            heartbeat_table           => ['table'],
            stop_command              => ['command'],
            start_command             => ['command'],
            site                      => ['text'],
            cross_site                => [flag => 0],
            check_repl_delay          => [flag => 1],
            check_repl_filter         => [flag => 1],
            latest_priority           => [flag => 1],
            multi_tier_slave          => [flag => 0],
            skip_reset_slave          => [flag => 0],
            map { $_ => ['command'] }
                qw(
                master_ip_failover_script master_ip_online_change_script shutdown_script report_script
                secondary_check_script alert_script init_conf_load_script
                ),
        )
    ),
    (
        pairmap { $a => { type => 'text', unused => $b } } (
            ssh_ip              => 'the address comes from ssh_host',
            skip_init_ssh_check => 'database hosts need no SSH to each other',
            use_gtid_auto_pos   => 'each replica keeps the way that it replicates now',
            handle_raw_binlog   => q{missing events are applied by the server's own applier},
            disable_log_bin     => 'missing events are logged as any replicated event is',
            client_libdir       => 'no client library is needed on the database hosts',
        )
    ),
);

sub parameter ($name)  { return $PARAMETER{$name} }
sub parameter_names () { return keys %PARAMETER }

sub defaults () {
    return { map { defined $PARAMETER{$_}{default} ? ($_ => $PARAMETER{$_}{default}) : () } keys %PARAMETER };
}

# Returns the value (undef for an empty one), and what was expected if the text is no such value.
sub read_value ($name, $text) {
    my $type = $PARAMETER{$name}{type};
    $text = _unquoted($type eq 'secret' ? $text : _without_comment($text, $type), $type);
    return if $text eq '';
    my ($expected, $reader) = $TYPE{$type}->@*;
    $text =~ s/\s*#.*// if $expected ne 'text';
    my $value = $reader->($text);
    return defined $value ? $value : (undef, $expected);
}

# A comment starts at a # or // that stands outside quotes, after a space.
sub _without_comment ($text, $type) {
    return '' if $text                       =~ /\A#/;
    return $1 if $type ne 'command' && $text =~ m{\A((["']).*?\2)(?:[ \t]+(?:#|//)|\z)}s;
    return $text =~ m{\A((?:"[^"]*"|'[^']*'|[^"'])*?)[ \t]+(?:#|//)} ? $1 : $text;
}

# In a command such as "a" --x "b" the outer quotes are no pair. In "a --x "b"" they are: the second one opens a word.
sub _unquoted ($text, $type) {
    my ($quote, $inner) = $text =~ /\A(["'])(.*)\1\z/s or return $text;
    return $inner if $type ne 'command';
    return $inner =~ /\A[^$quote]*(?:\z|[ =]$quote)/ ? $inner : $text;
}

1;
