package Regent::Node::Json;

use v5.26;
use warnings;
use experimental 'signatures';

# The helper's end of Regent::Util::Json, since perl-base has no JSON::PP. Text stays bytes; booleans become 1 and 0.

use Exporter 'import';
use Regent::Util::Error 'fail';

our @EXPORT_OK = qw(to_json from_json);

my %UNESCAPED = (b    => "\b", f     => "\f", n    => "\n", r => "\r", t => "\t");
my %WORD      = (true => 1,    false => 0,    null => undef);

sub to_json ($value) {
    return 'null' if !defined $value;
    return '[' . join(',', map { to_json($_) } @$value) . ']' if ref $value eq 'ARRAY';
    return '{' . join(',', map { _quote($_) . ':' . to_json($value->{$_}) } keys %$value) . '}' if ref $value eq 'HASH';
    return _is_number($value) ? "$value" : _quote("$value");
}

# Between two strings, & is as long as the shorter one. With a number it is a number.
sub _is_number ($value) {
    no warnings 'numeric';    ## no critic (ProhibitNoWarnings)
    return !ref $value && !utf8::is_utf8($value) && length((my $empty = '') & $value) && $value =~ /\A-?\d/;
}

sub _quote ($text) { return '"' . $text =~ s/([\x00-\x1f"\\])/sprintf '\u%04x', ord $1/ger . '"' }

sub from_json ($text) {
    my $value = _value(\$text);
    return $text =~ /\G\s*\z/gc ? $value : _malformed(\$text);
}

sub _value ($text) {
    return _object($text) if $$text =~ /\G\{/gc;
    return _array($text)  if $$text =~ /\G\[/gc;
    return $WORD{$1}      if $$text =~ /\G(true|false|null)/gc;
    return 0 + $1         if $$text =~ /\G(-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)/gca;
    return _string($text);
}

sub _object ($text) {
    my %object;
    while ($$text !~ /\G\}/gc) {
        _expect($text, ',') if %object;
        my $key = _string($text);
        _expect($text, ':');
        $object{$key} = _value($text);
    }
    return \%object;
}

sub _array ($text) {
    my @array;
    while ($$text !~ /\G\]/gc) {
        _expect($text, ',') if @array;
        push @array, _value($text);
    }
    return \@array;
}

sub _string ($text) {
    _expect($text, '"');
    my $string = '';
    while ($$text =~ /\G(?:([^"\\]+)|\\u([[:xdigit:]]{4})|\\(.))/gca) {
        $string .= $1 // (defined $2 ? chr hex $2 : $UNESCAPED{$3} // $3);
    }
    _expect($text, '"');
    return $string;
}

sub _expect ($text, $mark) { return $$text =~ /\G(.)/gc && $1 eq $mark || _malformed($text) }

sub _malformed ($text) { return fail(corrupt => 'malformed JSON at byte ' . (pos($$text) // 0)) }

1;
